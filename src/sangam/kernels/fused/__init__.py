"""Triton kernels. Each computes what the method of the same name in `kernels.reference` does."""
