"""One ATen graph in; Triton kernels and a launch plan out. Nothing here knows of cuts or of CUDA graphs.

Start reading at `pipeline`.
"""
