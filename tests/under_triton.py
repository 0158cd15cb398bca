"""Checks the Triton target with no GPU: `python tests/under_triton.py [--mock-gpu] PYTEST_ARGUMENTS`.

Runs the given tests with every kernel in Triton's interpreter, then compiles each kernel that they made for two GPUs.
The backing is the CPU, or with `--mock-gpu` the CUDA device of tests/gpu/mock_gpu.py.
"""

import multiprocessing
import os
import sys

ARCHITECTURES = (80, 90)
POINTEES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "uint8": "u8"}
POINTEES |= {f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)}


def compile_ahead(job):
    """Returns what went wrong, if anything. As at a launch, the kernel is specialised on some of its integers."""
    import triton
    from triton.backends.compiler import GPUTarget

    from foothill.kernel.triton.compiler import OPTIONS, jit_function

    generated, integers = job
    function, pending = jit_function(generated.source), iter(integers)
    types, constants, hints = {}, {}, {}
    for position, (name, dtype) in enumerate(zip(function.arg_names, generated.parameters, strict=True)):
        value = next(pending, 2**40 + 1) if dtype is None else 0
        types[name] = "*" + POINTEES[str(dtype)[6:]] if dtype else "i32" if -(2**31) <= value < 2**31 else "i64"
        if value == 1:
            types[name], constants[name] = "constexpr", 1
        elif value % 16 == 0:
            hints[(position,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(function, types, constants, hints)
    for architecture in ARCHITECTURES:
        try:
            assert triton.compile(source, GPUTarget("cuda", architecture, 32), OPTIONS).asm["cubin"]
        except Exception as error:
            return f"{generated.source}\ndoes not compile for sm_{architecture}: {error}\n{error.__cause__}"
    return None


def main():
    os.environ.update(FOOTHILL_TARGET="triton", TRITON_INTERPRET="1")
    if sys.argv[1:2] == ["--mock-gpu"]:
        del sys.argv[1]
        import gpu.mock_gpu  # noqa: F401
    import pytest

    from foothill.kernel.triton import compiler
    from foothill.kernel.triton.compiler import GENERATED

    first_integers, start = {}, compiler._start

    def noting(generated, programs, arguments):
        first_integers.setdefault(generated, [value for value in arguments if isinstance(value, int)])
        start(generated, programs, arguments)

    compiler._start = noting
    status = pytest.main(sys.argv[1:])
    jobs = [(generated, first_integers.get(generated, [])) for generated in GENERATED.values()]
    del os.environ["TRITON_INTERPRET"]  # Triton reads it when it is imported, so the compiling needs new processes
    with multiprocessing.get_context("spawn").Pool(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))) as pool:
        faults = list(filter(None, pool.imap_unordered(compile_ahead, jobs)))
    print(
        *faults[:3], f"{len(GENERATED) - len(faults)} of {len(GENERATED)} kernels compile for sm_80 and sm_90", sep="\n"
    )
    return int(status or bool(faults) or not GENERATED)


if __name__ == "__main__":
    sys.exit(main())
