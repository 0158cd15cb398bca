"""Not built: balancing experts between cards."""

raise ImportError("foothill does not implement mindiesd.eplb", name=__name__)
