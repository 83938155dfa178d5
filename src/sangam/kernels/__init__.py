"""The model's operations: a plain PyTorch reference, which is also the CPU path, and Triton kernels."""
