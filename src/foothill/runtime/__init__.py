"""The native glue: allocator, boxed kernel, plan cache and tape replay."""
