"""From a whole program to kernels.

A whole program is one function, whose statements may be of any size and share `Temporary` memory. Its loops are
already marked parallel or sequential. `PASSES` fuse its statements, cut the large ones into tiles that threads share,
and leave each top-level statement with all that it needs. `split` then makes kernels of those.
"""

from foothill.kernel.partition.enclose import enclose_statements, split, spread_loops
from foothill.kernel.partition.forward import forward_temporaries
from foothill.kernel.partition.keep import keep_shared_tiles
from foothill.kernel.partition.tile import tile_large_stores
from foothill.kernel.rewrite import Pass

__all__ = ["PASSES", "split"]

PASSES: tuple[Pass, ...] = (
    forward_temporaries,
    keep_shared_tiles,
    tile_large_stores,
    enclose_statements,
    spread_loops,
)
