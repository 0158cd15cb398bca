"""ATen operators in terms of the graph's few kinds of node."""

from foothill.graph.decompose import movement, norms, pointwise, reductions  # noqa: F401 (they fill the table)
from foothill.graph.decompose.table import DECOMPOSITIONS, FLOATS_ONLY, borrowed

__all__ = ["DECOMPOSITIONS", "FLOATS_ONLY", "borrowed"]
