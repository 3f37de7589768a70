"""Decides which of compilation, the kernels and the CUDA graph a job takes, by trying them on its own GPU."""
