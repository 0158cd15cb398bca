"""Tile kernels in Python, compiled to native code and verified against golden data. docs/pypto.md is the manual."""

# ruff: noqa: F401 (this module gathers the names)

import torch_npu
from pypto import frontend, pypto_impl
from pypto.dtypes import DataType
from pypto.errors import (
    DTypeError,
    NotConcreteError,
    OutOfBoundsError,
    PyptoError,
    ScopeError,
    ShapeError,
    TileShapeWarning,
    UnwrittenError,
)
from pypto.frontend import function, jit
from pypto.language.arithmetic import (
    abs,
    add,
    amax,
    amin,
    cast,
    ceil,
    clamp,
    cos,
    div,
    eq,
    erf,
    exp,
    expm1,
    floor,
    ge,
    gt,
    le,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    lt,
    matmul,
    maximum,
    mean,
    minimum,
    mul,
    ne,
    neg,
    pow,
    prod,
    reciprocal,
    relu,
    round,
    rsqrt,
    sigmoid,
    sin,
    softmax,
    sqrt,
    sub,
    sum,
    tanh,
    trunc,
    where,
)
from pypto.language.control import loop, otherwise, when
from pypto.language.creation import arange, full, ones, tensor, zeros
from pypto.language.hints import set_cube_tile_shapes, set_vec_tile_shapes
from pypto.language.movement import (
    assemble,
    clone,
    concat,
    expand_clone,
    gather,
    index_select,
    permute,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
    view,
)
from pypto.language.probes import pass_verify_print, pass_verify_save
from pypto.language.scalars import SymbolicScalar
from pypto.language.tensor import DYNAMIC, Tensor
from pypto.verification.report import VerifyError
from pypto.verification.settings import set_verify_golden_data, set_verify_options

DT_FP32, DT_FP16, DT_BF16 = DataType.DT_FP32, DataType.DT_FP16, DataType.DT_BF16
DT_INT8, DT_UINT8, DT_INT16 = DataType.DT_INT8, DataType.DT_UINT8, DataType.DT_INT16
DT_INT32, DT_INT64, DT_BOOL = DataType.DT_INT32, DataType.DT_INT64, DataType.DT_BOOL


def __getattr__(name: str) -> None:
    raise AttributeError(
        f"foothill does not implement pypto.{name}; docs/pypto-reference.md lists the names that it has"
    )
