"""The native glue: allocator, boxed kernel, plan cache and tape replay."""

# First, since under FOOTHILL=on it imports the modules here, and none of them may be half loaded then.
import torch  # noqa: F401
