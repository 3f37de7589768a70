"""Each fused op: a plain PyTorch reference beside its Triton kernels."""
