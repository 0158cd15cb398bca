"""From LLVM's text to machine code, and from machine code to an address."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from foothill.kernel.llvm.emit import ENTRY
from foothill.kernel.llvm.processor import Processor
from foothill.runtime.locks import fork_safe_lock

KERNELS_A_LINKER = 64  # a linker keeps a few kilobytes of each kernel that it unloads, until it is itself dropped

_lock = fork_safe_lock()  # LLVM's context and target machines serve one thread at a time
_library_numbers = itertools.count()
_unused: list[Any] = []  # libraries that wait for the lock, to be unloaded


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in sorted(processor.features))
    if processor.name != "neon" and "avx512f" not in processor.features:
        features += ",-avx512f"  # a virtual machine may hide what its processor's name implies
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(cpu=processor.cpu, features=features, opt=2, reloc="pic", codemodel="small")


def _optimised(text: str, processor: Processor) -> Any:
    machine = _machine(processor)
    module = llvm.parse_assembly(
        f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n{text}'
    )
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    pipeline = builder.getModulePassManager()
    pipeline.run(module, builder)
    llvm.newpassmanagers.NewPassManager._dispose(pipeline)  # llvmlite's `close` misses this, and leaks 50 KB
    pipeline.detach()
    return module


def object_code(text: str, processor: Processor) -> bytes:
    with _lock:
        return _machine(processor).emit_object(_optimised(text, processor))


def assembly(text: str, processor: Processor) -> str:
    with _lock:
        return _machine(processor).emit_assembly(_optimised(text, processor))


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    """An earlier generation lives on in its libraries, until the last is unloaded."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


class _Lease:
    """A library stays loaded for as long as this lives."""

    def __init__(self, library: Any) -> None:
        weakref.finalize(self, _unused.append, library).atexit = False


class Address(int):
    """Of a function that stays loaded for as long as this object lives. An equal int does not keep it."""

    lease: _Lease


def load(code: bytes, name: str = ENTRY, routines: Iterable[tuple[str, int]] = ()) -> Address:
    """The address of a function in `code`. It may call `routines`, which the caller must keep loaded."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
    for routine, address in routines:
        builder.import_symbol(routine, address)
    with _lock:
        while _unused:
            _unused.pop().close()
        number = next(_library_numbers)
        library = builder.link(_linker(number // KERNELS_A_LINKER), f"kernel{number}")
    entry = Address(library[name])
    entry.lease = _Lease(library)
    return entry
