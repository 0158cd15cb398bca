"""The npu device: dispatch, formats, view planner, streams, capture and collectives."""
