"""From an FX graph to a tape of fused kernels."""
