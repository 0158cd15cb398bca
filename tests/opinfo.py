"""Compares the device with the CPU on torch's own OpInfo samples. It takes minutes, so pytest does not collect it.

python tests/opinfo.py [--samples N] [--format 29] [--captured] [NAME ...]
"""

import argparse
import collections
import faulthandler
import itertools
import warnings

import torch
import torch_npu
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64)
# foothill's own kernels sum in another order, and round half types once where torch's round several times.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def twin(value, device, code=None):
    """The same view of a copy of the whole storage, since some samples reach outside their tensors."""
    if isinstance(value, str | torch.device) and str(value).startswith("npu"):
        return device
    if not isinstance(value, torch.Tensor) or not value.is_npu:
        return value
    storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device=device).copy_(value.untyped_storage())
    made = torch.empty(0, dtype=value.dtype, device=device)
    made.set_(storage, value.storage_offset(), value.shape, value.stride())
    if code is not None and made.ndim >= 2 and made.nbytes == storage.nbytes():
        made = torch_npu.npu_format_cast(made, code)
    return made.requires_grad_(value.requires_grad)


def evaluate(info, arguments, gradients):
    first, args, kwargs = arguments
    torch.manual_seed(0)
    outputs = tree_leaves(info(first, *args, **kwargs))
    tracked = [each for each in outputs if getattr(each, "requires_grad", False) and each.layout == torch.strided]
    inputs = [each for each in tree_leaves(arguments) if getattr(each, "requires_grad", False)]
    if gradients and tracked and inputs:
        weights = [torch.linspace(1, 2, each.numel()).to(each.device, each.dtype).view(each.shape) for each in tracked]
        outputs += torch.autograd.grad(tracked, inputs, weights, allow_unused=True)
    return outputs


def replayed(info, arguments, _):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        outputs = tree_leaves(info(arguments[0], *arguments[1], **arguments[2]))
    torch.manual_seed(0)
    graph.replay()
    return outputs


def compare(info, dtype, count, code, run):
    """Raises at the first sample that differs, and otherwise says whether any was compared."""
    gradients = dtype == torch.float32 and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    gradients &= run is evaluate
    samples = list(itertools.islice(info.sample_inputs("npu", dtype, requires_grad=gradients), 10 * count))
    compared = False
    for sample in samples[:: max(1, len(samples) // count)][:count]:
        arguments = (sample.input, sample.args, sample.kwargs)
        try:
            expected = evaluate(info, tree_map(lambda each: twin(each, "cpu"), arguments), gradients)
        except Exception:  # the CPU refuses it too, so there is nothing to compare with
            continue
        got = run(info, tree_map(lambda each: twin(each, "npu", code), arguments), gradients)
        for ours, theirs in zip(got, expected, strict=True):
            if not isinstance(theirs, torch.Tensor):
                assert ours == theirs or repr(ours) == repr(theirs), (ours, theirs)
            elif info.name in UNINITIALISED:
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            else:
                allowed = TOLERANCES.get(theirs.dtype)
                torch.testing.assert_close(ours.cpu(), theirs, rtol=allowed, atol=allowed, equal_nan=True)
        compared = True
    return compared


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, default=4, help="for each operator and type")
    parser.add_argument("--format", type=int, help="cast the inputs to this storage format")
    parser.add_argument("--captured", action="store_true", help="replay each forward call from an NPUGraph")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")

    run = replayed if options.captured else evaluate
    passed, failed = collections.Counter(), collections.Counter()
    for info, dtype in itertools.product(op_db, DTYPES):
        if dtype in info.supported_dtypes("cpu") and (not options.names or info.name in options.names):
            try:
                passed[dtype] += compare(info, dtype, options.samples, options.format, run)
            except Exception as error:
                failed[dtype] += 1
                print(f"{info.full_name} {dtype}: {' '.join(str(error).split())[:200]}", flush=True)
    for dtype in DTYPES:
        print(f"{dtype}: {passed[dtype]} of {passed[dtype] + failed[dtype]} operators equal the CPU")


if __name__ == "__main__":
    main()
