"""Holds generated code to the reference target, in memory that shows every stray access."""

import itertools

import numpy as np

import graphkiln as gk
from graphkiln.ir.size import Symbol
from graphkiln.ir.types import INT32, TensorType
from graphkiln.ops import Builder
from graphkiln.targets.base import CompileJob
from graphkiln.targets.cpu.compile import compile_module
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.runtime.executable import CpuExecutable
from graphkiln.targets.cpu.tools.guard_pages import between_guard_pages
from graphkiln.targets.weights import join
from support import assert_close, assert_native, normal

IN_MEMORY = CompileJob(lambda weights: join(weights.size, weights.pieces()), {})


def poisoned(like):
    """Every bit is set, which makes a NaN of any float."""
    return np.full(like.nbytes, 0xFF, np.uint8).view(like.dtype).reshape(like.shape)


def made_up_feeds(model, **sizes):
    """Normal floats, small integers and fair booleans for each input of a compiled model."""
    feeds = {}
    for seed, spec in enumerate(model.inputs):
        numbers = normal(*(sizes.get(size, size) for size in spec.shape), dtype=np.float64, seed=seed)
        if spec.dtype.kind in "biu":
            numbers = numbers > 0 if spec.dtype == bool else (4 * numbers).astype(int)
        feeds[spec.name] = np.asarray(numbers).astype(spec.dtype)
    return feeds


class Checked:
    """A model compiled for both targets, which must agree on every call."""

    def __init__(self, source, **tolerance):
        self.native, self.reference = gk.compile(source, threads=2), gk.compile(source, target="ref")
        self.tolerance = tolerance

    def run(self, feeds):
        expected = self.reference.run(feeds)
        for at_end in (False, True):
            into = {
                name: between_guard_pages(poisoned(array), at_end, writable=True)
                for name, array in expected.items()
            }
            self.native.run(
                {name: between_guard_pages(array, at_end) for name, array in feeds.items()}, into=into
            )
            for name, array in into.items():
                assert_close(array, expected[name], **self.tolerance)
        return expected

    def at(self, given=None, /, **sizes):
        """Run with these named sizes. Inputs that are not given are made up."""
        try:
            return self.run(made_up_feeds(self.native, **sizes) | (given or {}))
        except AssertionError as error:
            error.add_note(f"with the sizes {sizes}")
            raise

    def sweep(self, **choices):
        """Run with every combination of the named sizes. One compilation must serve them all."""
        for sizes in itertools.product(*choices.values()):
            self.at(**dict(zip(choices, sizes)))
        assert_native(self.native, "cpu")


def native_executable(module):
    """The module just as it is, with no passes."""
    code = compile_module(module, host_target(), IN_MEMORY)
    return CpuExecutable(code.binary, code.weights, 1, {})


def chooser(build, *dtypes):
    """Compiles several results of some vectors, `build(b, *vectors) -> dict`, into a single kernel.

    Returns a function of a key and the arrays, which computes that key's result.
    """
    b = Builder()
    choice = b.input("choice", TensorType(INT32, ()))
    results = build(b, *(b.input("", TensorType(dtype, (Symbol("n"),))) for dtype in dtypes))
    chosen, *others = results.values()
    for number, result in enumerate(others, 1):
        chosen = b.select(b.eq(b.broadcast(choice, result.shape), number), result, chosen)
    executable = native_executable(b.finish([chosen]))
    assert executable.host_steps == 0

    def compute(key, *arrays):
        inputs = [
            np.array(list(results).index(key), INT32),
            *(between_guard_pages(array, True) for array in arrays),
        ]
        return executable.run(inputs, {"n": len(arrays[0])}, [None])[0]

    return compute
