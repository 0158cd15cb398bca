"""Not built: sharing one copy of the weights between processes."""

raise ImportError("foothill does not implement mindiesd.share_memory", name=__name__)
