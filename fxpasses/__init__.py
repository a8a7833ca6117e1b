"""Cut FX graphs around ops that a CUDA graph cannot hold, and replay the rest."""
