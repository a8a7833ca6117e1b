"""Programs modelled on faults that users of other compilers and of CUDA graphs have reported."""
