"""The Triton target: kernels for a GPU, or for Triton's interpreter."""
