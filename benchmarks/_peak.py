"""Calls that run at the machine's top rate on all of torch's threads, each with its work: values for `Case.peak`."""

import functools

import torch
import torch_npu  # noqa: F401

from benchmarks.harness import Call
from foothill.kernel.llvm import jit, products
from foothill.kernel.llvm.access import read, write
from foothill.kernel.llvm.assembly import Assembly, Cell, Reg, constant
from foothill.kernel.llvm.processor import host
from foothill.runtime.replay import Replay
from foothill.runtime.tape import KernelCall, TapeBuilder

_STEPS = 100_000
_STREAMS = 4  # that each thread reads at once; one alone does not keep the memory busy
_BYTES_READ = 512 << 20  # far more than any cache


@functools.cache
def multiply_adds(dtype: torch.dtype) -> tuple[Call, float]:
    """In registers alone, and counted in GFLOP. A type with no instruction of its own gets those of float32."""
    asm = Assembly(processor := host())
    product, lanes = products.choose(processor, dtype, dtype), processor.lanes
    memory = asm.named("load ptr, ptr %words")
    factor = read(asm, memory, product.left, lanes * product.group, None)
    places = [asm.advance(memory, constant(i * lanes), product.total) for i in range(processor.registers * 3 // 4)]
    totals = [Cell(asm, read(asm, place, product.total, lanes, None)) for place in places]
    with asm.loop(constant(0), constant(_STEPS)):
        for total in totals:
            total.set(products.accumulate(asm, product, total.get(), factor, factor))
    for total, place in zip(totals, places, strict=True):
        write(asm, place, total.get(), None)
    call = _on_every_thread(asm, torch.zeros(len(totals) * lanes))
    return call, 2 * _STEPS * len(totals) * lanes * product.group * torch.get_num_threads() / 1e9


@functools.cache
def reads() -> tuple[Call, float]:
    """From main memory, counted in GB."""
    asm = Assembly(processor := host())
    lanes, threads = processor.lanes, torch.get_num_threads()
    length = _BYTES_READ // 4 // (threads * _STREAMS) // 1024 * 1024 + 5 * lanes
    first = asm.binary("mul", Reg("%begin", torch.int64), _STREAMS * length)
    memory, seen = (
        asm.advance(asm.named("load ptr, ptr %words"), first, torch.int32),
        Cell(asm, constant(0, torch.int32, lanes)),
    )
    with asm.loop(constant(0), constant(length), lanes) as position:
        for stream in range(_STREAMS):
            address = asm.advance(memory, asm.binary("add", position, stream * length), torch.int32)
            seen.set(asm.binary("or", seen.get(), read(asm, address, torch.int32, lanes, None)))
    write(asm, memory, seen.get(), None)
    values = torch.ones(threads * _STREAMS * length, dtype=torch.int32, device="npu")
    return _on_every_thread(asm, values), values.nbytes / 1e9


def _on_every_thread(asm: Assembly, memory: torch.Tensor) -> Call:
    text = asm.text("@kernel(ptr %words, i64 %begin, i64 %end, ptr %scratch)")
    entry, tape = jit.load(jit.object_code(text, asm.processor)), TapeBuilder()
    view = tape.constant(memory)
    tape.steps.append(KernelCall("peak", entry, (view,), (view,), torch.get_num_threads(), 1, 0))
    return Replay(tape.finish([]), "cpu")
