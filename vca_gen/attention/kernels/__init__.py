"""Fused ops: Triton kernels for VCA and adaLN, oneDNN's linear layers, and a convolution that the compiler fuses."""
