"""Tells the glue which calls the card's rules must see, and how each operator touches memory."""

import torch

from foothill.card import checks, report
from foothill.device import options, races
from foothill.device.records import record_of
from foothill.runtime.glue import native
from foothill.runtime.internals import OpOverload
from foothill.runtime.plans import Sign, Trait
from foothill.runtime.schemas import picks_elements

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def install() -> None:
    checks.device.jit_compile = options.jit_compile
    checks.device.private_format = _private_format
    races.install()
    report.save_if_asked()


def signs(op: OpOverload) -> int:
    mask = 0
    for wanted in checks.signs_for(op):
        mask |= (
            Sign.HIGH_RANK * wanted.high_rank | Sign.CHANNELS_LAST * wanted.channels_last | Sign.ALWAYS * wanted.always
        )
        mask |= sum(1 << native().scalar_type(dtype) for dtype in wanted.dtypes)
    return mask


def ordering_traits(op: OpOverload) -> Trait:
    name, _ = checks.name_of(op)
    traits = Trait(0)
    if name in ("empty", "empty_strided", "resize"):
        traits |= Trait.ALLOCATES
    if op is torch.ops.aten.copy_.default:
        traits |= Trait.COPIES
    if name in ("index", "index_put", "_index_put_impl"):
        traits |= Trait.WAITS_FOR_MASK
    elif _WAITING_TAGS.intersection(op.tags) or checks.falls_back(op):
        traits |= Trait.WAITS
    if picks_elements(op):
        traits |= Trait.PARTIAL
    return traits


def _private_format(tensor: torch.Tensor) -> str | None:
    record = record_of(tensor) if type(tensor) in (torch.Tensor, torch.nn.Parameter) else None
    return record.format.name if record and record.tiled else None
