"""The kernels that fusion cannot derive."""
