"""Compiles products, convolutions and attention for each instruction set, and prints how each was checked.

Code that this processor cannot run is run under qemu-aarch64 where that and ld.lld are installed. This is a program
of its own because it replaces the compiler's idea of the machine.
"""

import dataclasses
import gc
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from foothill.kernel.launch import Kernel
from foothill.kernel.llvm import compiler, jit
from foothill.kernel.llvm import processor as processors
from foothill.ops.registry import load_lowerings
from foothill.runtime.replay import Replay
from foothill.runtime.tape import Derive, TapeBuilder, View

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
HOST, LOAD = processors.host(), jit.load
BASE, SIZE, HEADER = 0x10000000, 4 << 20, 4096  # of the emulated program's memory

# It reads its memory from a file, runs the kernel that the header describes, and writes the memory back.
# The array is the machine code of `mov x8, x4; svc 0; ret`: a system call, with no assembler or C library.
DRIVER = f"""
@memory = global [{SIZE} x i8] zeroinitializer, section ".memory"
@system_call = constant [3 x i32] [i32 u0xAA0403E8, i32 u0xD4000001, i32 u0xD65F03C0], section ".text.raw"
declare void @kernel(ptr, i64, i64, ptr)
define void @_start() nounwind {{
  call void @system_call(i64 0, ptr @memory, i64 {SIZE}, i64 0, i64 67)
  %tasks = load i64, ptr @memory
  %scratch = load ptr, ptr getelementptr (i64, ptr @memory, i64 1)
  call void @kernel(ptr getelementptr (i64, ptr @memory, i64 2), i64 0, i64 %tasks, ptr %scratch)
  call void @system_call(i64 0, ptr @memory, i64 {SIZE}, i64 0, i64 68)
  call void @system_call(i64 0, ptr null, i64 0, i64 0, i64 93)
  unreachable
}}
define ptr @memset(ptr %start, i32 %value, i64 %count) nounwind {{
entry:
  %byte = trunc i32 %value to i8
  br label %head
head:
  %at = phi i64 [0, %entry], [%next, %body]
  %more = icmp ult i64 %at, %count
  br i1 %more, label %body, label %done
body:
  %address = getelementptr i8, ptr %start, i64 %at
  store volatile i8 %byte, ptr %address
  %next = add i64 %at, 1
  br label %head
done:
  ret ptr %start
}}
"""

objects = [[]]  # what stands for an address is a place in this list


def keep_object(code, name="kernel", routines=()):
    objects.append([code, *(objects[address][0] for _, address in routines)])
    return len(objects) - 1


def kernel_calls(steps):
    for step in steps:
        yield from kernel_calls(step.steps) if isinstance(step, Derive) else [step]


def emulate(tape, tensors, processor):
    memory, starts, free = torch.zeros(SIZE, dtype=torch.uint8), {}, HEADER

    def place(view):
        nonlocal free
        if view.slot not in starts:
            starts[view.slot] = free
            free += -(-max(view.slot.nbytes, view.numel * view.dtype.itemsize) // 64) * 64
        offset = starts[view.slot] // view.dtype.itemsize + view.offset
        return memory.view(view.dtype).as_strided(view.shape, view.strides, offset)

    def word(argument):
        if isinstance(argument, View):
            return struct.pack("q", BASE + place(argument).storage_offset() * argument.dtype.itemsize)
        return struct.pack("d" if isinstance(argument, float) else "q", argument)

    for view, tensor in zip(tape.inputs, tensors, strict=True):
        place(view).copy_(tensor)
    driver = jit.object_code(DRIVER, processor)
    with tempfile.TemporaryDirectory() as folder:
        for call in kernel_calls(tape.steps):
            files = [Path(folder, f"{number}.o") for number in range(1 + len(objects[call.entry]))]
            for file, code in zip(files, [driver, *objects[call.entry]], strict=True):
                file.write_bytes(code)
            program, image = Path(folder, "program"), Path(folder, "image")
            subprocess.run(["ld.lld", f"--section-start=.memory={BASE:#x}", "-o", program, *files], check=True)
            words = b"".join(map(word, call.args))
            assert free + call.scratch_bytes <= SIZE
            header = word(call.tasks) + word(BASE + free) + words
            image.write_bytes(header + memory.numpy().tobytes()[len(header) :])
            with image.open("r+b") as stream:
                subprocess.run(["qemu-aarch64", "-cpu", "max", program], stdin=stream, check=True)
            memory.copy_(torch.frombuffer(bytearray(image.read_bytes()), dtype=torch.uint8))
    return place(tape.outputs[0])


def calls(processor, floats):
    """Operators, their tensors and their other arguments. Small whole numbers make the products exact."""

    def numbers(dtype, *shape):
        return torch.randint(-3, 4, shape).to(dtype)

    wide = [torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(17, 39), (75, 39)]]
    yield aten._int_mm.default, [wide[0], wide[1].t()], ()
    if floats or "avx512bf16" in processor.features:
        yield aten.mm.default, [numbers(torch.bfloat16, 17, 39), numbers(torch.bfloat16, 75, 39).t()], ()
        yield ATTENTION, [numbers(torch.bfloat16, 1, 2, count, 20) for count in (70, 45, 45)], (0.0, True)
    if floats:
        yield aten.mm.default, [numbers(torch.float16, 23, 39), numbers(torch.float16, 39, 75)], ()
        layer = [numbers(torch.float32, 1, 21, 23, 37).movedim(-1, 1), numbers(torch.float32, 35, 37, 3, 3)]
        yield aten.convolution.default, layer, (None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
        yield ATTENTION, [numbers(torch.float32, 1, 2, count, 20) for count in (2, 45, 45)], (0.0, False)


def check(processor, floats):
    is_native = processor.features <= HOST.features
    is_emulated = not is_native and processor.name == "neon" and shutil.which("qemu-aarch64") and shutil.which("ld.lld")
    processors.host = compiler.host = lambda: processor
    jit.load = LOAD if is_native else keep_object
    for kernel in (item for item in gc.get_objects() if type(item) is Kernel):
        kernel._compiled.cache_clear()
    for op, tensors, rest in calls(processor, floats):
        exact = [tensor.double() for tensor in tensors]
        builder, expected, options = TapeBuilder(), op(*exact, *rest) if rest else exact[0] @ exact[1], {}
        views = [builder.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
        if op is aten.convolution.default:  # as a graph asks for it, which takes Winograd's kernel
            views[1].slot.is_weight = True
            options = {"out": builder.empty(torch.float32, expected.shape, expected.stride())}
        result = load_lowerings()[op](builder, *views, *rest, **options)
        if op is ATTENTION:
            result, expected = result[0], expected[0]
        tape = builder.finish([result])
        if is_native or is_emulated:
            got = Replay(tape, "cpu")(*tensors)[0] if is_native else emulate(tape, tensors, processor)
            allowed = (2e-2 if got.dtype == torch.bfloat16 else 2e-3) if rest else 0
            torch.testing.assert_close(got, expected.to(got.dtype), rtol=0, atol=allowed)
    return "ran" if is_native else "emulated" if is_emulated else "compiled"


def main():
    torch.manual_seed(0)
    extras = {"avx512": {"avx512vnni", "avx512bf16"}, "avx2": {"avxvnni"}, "neon": {"dotprod"}}
    for name, plain in processors.INSTRUCTION_SETS.items():
        print(name, check(plain, floats=True))
        extended = dataclasses.replace(plain, features=plain.features | extras[name])
        print(f"{name} with dot instructions", check(extended, floats=False))


if __name__ == "__main__":
    main()
