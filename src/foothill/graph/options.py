"""The settings of one compilation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    fuse: bool = True  # otherwise each call runs the kernel that eager would, and gives the same bits
    unfused: frozenset[str] = frozenset()  # operators, such as "aten::gelu", that stay calls of their own
    keep_weights: bool = True  # packed and cast copies of parameters last until the parameter changes
    trains: bool = False  # parameters that take gradients are about to change, so no copy of them is kept
    log_folder: str | None = None  # gets a text file for each tape
