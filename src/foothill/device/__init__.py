"""The npu device: dispatch, formats, view planner, streams, capture and collectives."""

# First, since under FOOTHILL=on it imports the modules here, and none of them may be half loaded then.
import torch  # noqa: F401
