"""Comparing a kernel with golden data: as traced, after each pass, and as native code."""
