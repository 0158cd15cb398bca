"""From LLVM's text to machine code, and from machine code to an address."""

import functools
import itertools
import threading
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from foothill.kernel.llvm.emit import ENTRY
from foothill.kernel.llvm.processor import Processor

_lock = threading.Lock()  # LLVM's context and target machines serve one thread at a time
_library_numbers = itertools.count()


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
    builder.getModulePassManager().run(module, builder)
    return module


def object_code(text: str, processor: Processor) -> bytes:
    with _lock:
        return _machine(processor).emit_object(_optimised(text, processor))


def assembly(text: str, processor: Processor) -> str:
    with _lock:
        return _machine(processor).emit_assembly(_optimised(text, processor))


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


_loaded: dict[bytes, Any] = {}


def load(code: bytes, name: str = ENTRY, routines: Iterable[tuple[str, int]] = ()) -> int:
    """The address of a function in `code`, which may call `routines`. It stays loaded: tapes hold only the address."""
    with _lock:
        if code not in _loaded:
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
            for routine, address in routines:
                library.import_symbol(routine, address)
            _loaded[code] = library.link(_linker(), f"kernel{next(_library_numbers)}")
        return _loaded[code][name]
