"""Checks the Triton target with no GPU: `python tests/under_triton.py PYTEST_ARGUMENTS`.

Runs the given tests with every kernel in Triton's interpreter, then compiles each kernel that they made for two GPUs.
"""

import multiprocessing
import os
import sys

ARCHITECTURES = (80, 90)
POINTEES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "uint8": "u8"}
POINTEES |= {f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)}


def compile_ahead(generated):
    """Returns what went wrong, if anything."""
    import triton
    from triton.backends.compiler import GPUTarget

    from foothill.kernel.triton.compiler import OPTIONS, jit_function

    function = jit_function(generated.source)
    types = ["i64" if dtype is None else "*" + POINTEES[str(dtype)[6:]] for dtype in generated.parameters]
    source = triton.compiler.ASTSource(function, dict(zip(function.arg_names, types, strict=True)))
    for architecture in ARCHITECTURES:
        try:
            assert triton.compile(source, GPUTarget("cuda", architecture, 32), OPTIONS).asm["cubin"]
        except Exception as error:
            return f"{generated.source}\ndoes not compile for sm_{architecture}: {error}\n{error.__cause__}"
    return None


def main():
    os.environ.update(FOOTHILL_TARGET="triton", TRITON_INTERPRET="1")
    import pytest

    from foothill.kernel.triton.compiler import GENERATED

    status = pytest.main(sys.argv[1:])
    del os.environ["TRITON_INTERPRET"]  # Triton reads it when it is imported, so the compiling needs new processes
    with multiprocessing.get_context("spawn").Pool(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))) as pool:
        faults = list(filter(None, pool.imap_unordered(compile_ahead, GENERATED.values())))
    print(
        *faults[:3], f"{len(GENERATED) - len(faults)} of {len(GENERATED)} kernels compile for sm_80 and sm_90", sep="\n"
    )
    return int(status or bool(faults) or not GENERATED)


if __name__ == "__main__":
    sys.exit(main())
