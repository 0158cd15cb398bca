"""Checks the Triton target with no GPU: `python tests/under_triton.py [--mock-gpu] PYTEST_ARGUMENTS`.

Runs the given tests with every kernel in Triton's interpreter, then compiles each kernel that they made for two GPUs.
The backing is the CPU, or with `--mock-gpu` the CUDA device of tests/gpu/mock_gpu.py.
"""

import functools
import multiprocessing
import os
import sys

ARCHITECTURES = (80, 90)
SHARED_BYTES = 99 << 10  # that a program may have on the smallest GPUs from sm_80


class Driver:
    """As much of a GPU as Triton's launcher asks about before it loads a kernel."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def compile_ahead(job):
    """Returns what went wrong, if anything. The launcher checks the options and specialises on the integers."""
    from triton.runtime import driver

    from foothill.kernel.triton.compiler import OPTIONS, jit_function

    generated, integers = job
    pending = iter(integers)
    arguments = [dtype or next(pending, 2**40 + 1) for dtype in generated.parameters]
    for architecture in ARCHITECTURES:
        driver.set_active(Driver(architecture))
        try:
            kernel = jit_function(generated.source).warmup(*arguments, grid=(1,), **OPTIONS)
            assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES, "it needs too much shared memory"
        except Exception as error:
            return f"{generated.source}\ndoes not compile for sm_{architecture}: {error}\n{error.__cause__}"
    return None


def sum_dots_in_order():
    """The interpreter's BLAS gives a row other bits at another place in its block. A GPU does not."""
    import numpy
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock = InterpreterBuilder.create_dot

    def create_dot(builder, left, right, total, *settings):
        if left.data.dtype != numpy.float32:
            return stock(builder, left, right, total, *settings)
        terms = left.data.T[:, :, None] * right.data[:, None, :]
        return TensorHandle(functools.reduce(numpy.add, terms, total.data), total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot


def main():
    os.environ.update(FOOTHILL_TARGET="triton", TRITON_INTERPRET="1")
    if sys.argv[1:2] == ["--mock-gpu"]:
        del sys.argv[1]
        import gpu.mock_gpu  # noqa: F401
    import pytest

    from foothill.kernel.triton import compiler
    from foothill.kernel.triton.compiler import GENERATED

    sum_dots_in_order()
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
