"""A graph that grows a node at a time, and knows what each of its tensors holds in each of several runs.

ONNX Runtime works out every node as it is added, so the code that proposes nodes needs no shape rules: a
node that does not suit its operands is simply rejected. Where ONNX Runtime lacks a kernel for an element
type, the reference target stands in.

Inputs and constants are small whole numbers, even as floats, so most results are exact in any order of
summation and are compared exactly. Operators that jump, such as comparisons, take only exact operands.
"""

import itertools
import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import graphkiln as gk
from support import onnxruntime_session, run
from support.views import viewed

RUNS = 3
OPSET = 21
LARGEST_VALUE = 2000
MAX_ELEMENTS = 150_000
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class Rejected(Exception):
    """A proposal does not suit the graph."""


def fixed(length):
    """A size is a tuple of its lengths in each run."""
    return (length,) * RUNS


def is_fixed(size):
    return len(set(size)) == 1


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: list
    peak: float = 1
    """The largest magnitude on the way here."""
    precision: float = 0
    """The error allowed, as a share of the peak. Zero means that the values are exact."""

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def is_float(self):
        return "float" in self.dtype.name

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        return list(zip(*(array.shape for array in self.arrays)))

    def declaration(self, is_named=True):
        sizes = [
            n[0] if is_fixed(n) else "_".join(map(str, ("n", *n))) if is_named else None for n in self.shape
        ]
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), sizes)


class Graph:
    def __init__(self, seed, views=0.1):
        """`views` is the share of the anchors' operands that get a chain of views."""
        self.rng, self.views = random.Random(seed), views
        self._numbers = np.random.default_rng(seed)
        self._names = (f"t{number}" for number in itertools.count())
        self.inputs, self.constants, self.nodes, self.results = [], [], [], []
        lengths = [1, 2, 3, 4, 5, 7, 8, 16, 17, 33] + [0] * (self.rng.random() < 0.15)
        self._symbols = [tuple(self.rng.choices(lengths, k=RUNS)) for _ in range(2)]

    # ------------------------------------------------------------ leaves

    def size(self, varies=0.4):
        if self.rng.random() < varies:
            return self.rng.choice(self._symbols)
        return fixed(self.rng.choice([1, 2, 2, 3, 4, 4, 5, 6, 8, 9, 12, 16, 17, 32, 48, 70, 300]))

    def varying(self, lengths):
        return tuple(self.rng.sample(lengths, RUNS))

    def leaf(self, arrays, is_fed):
        tensor = Tensor(next(self._names), arrays)
        (self.inputs if is_fed else self.constants).append(tensor)
        return tensor

    def fresh(self, shape, dtype, is_fed=False, low=-3, high=3):
        """Random whole numbers. Unless they are to be fed, they are a constant if the shape allows."""
        shapes = [[size[number] for size in shape] for number in range(RUNS)]
        if max(map(math.prod, shapes)) > MAX_ELEMENTS:
            raise Rejected
        low, high = (
            (0, 1) if dtype == np.bool_ else (max(low, 0) if np.dtype(dtype).kind == "u" else low, high)
        )
        arrays = [
            np.array(self._numbers.integers(low, high + 1, lengths)).astype(dtype) for lengths in shapes
        ]
        is_fed = is_fed or not all(map(is_fixed, shape))
        return self.leaf(arrays if is_fed else arrays[:1] * RUNS, is_fed)

    def argument(self, contents, dtype=np.int64, fed=0.0):
        """A given array, which is fed with the probability `fed`."""
        return self.leaf([np.array(contents, dtype)] * RUNS, self.rng.random() < fed)

    def pick(self, suits=lambda tensor: True):
        """An earlier tensor. The latest are the likeliest, so that chains form."""
        found = [t for t in self.inputs[:1] + self.results if suits(t)]
        if not found:
            raise Rejected
        return found[-1 - min(int(self.rng.expovariate(0.9)), len(found) - 1)]

    # ------------------------------------------------------------ nodes

    def add(self, op_type, *inputs, outputs=1, rounds=False, captures=(), **attributes):
        """Add a node and return its first result. `rounds` says that its floats may be inexact."""
        names = [next(self._names) for _ in range(outputs)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, **attributes)
        operands = list(dict.fromkeys(filter(None, (*inputs, *captures))))
        results = [Tensor(name, list(arrays)) for name, arrays in zip(names, zip(*_evaluate(node, operands)))]
        for result in results:
            peaks = [abs(array.astype(np.float64)).max(initial=1) for array in result.arrays]
            is_small = result.rank <= 5 and max(array.size for array in result.arrays) <= MAX_ELEMENTS
            has_one_rank = len({array.ndim for array in result.arrays}) == 1
            if not (is_small and has_one_rank and all(peak <= LARGEST_VALUE for peak in peaks)):
                raise Rejected
            result.peak = max(*peaks, *(x.peak for x in operands))
            if result.is_float and (rounds or any(x.precision for x in operands)):
                own = 1e-4 if result.dtype.itemsize > 2 else 1e-1 if result.dtype == BFLOAT16 else 2e-2
                result.precision = max(own, *(x.precision for x in operands))
        self.nodes.append(node)
        self.results += results
        return results[0]

    def operand(self, x):
        """What an anchor reads in place of `x`."""
        return viewed(self, x) if self.rng.random() < self.views else x

    def anchor(self, op_type, *inputs, **keywords):
        """Add a node that has a kernel of its own, and so assumes something of how its operands lie."""
        return self.add(op_type, *map(self.operand, inputs), **keywords)

    def outputs(self):
        """Every result that nothing reads, and some that something does."""
        read = {name for node in self.nodes for name in node.input}
        return [t for t in self.results if t.name not in read or self.rng.random() < 0.07]

    def model(self, outputs):
        inputs = [tensor.declaration(is_named=self.rng.random() < 0.8) for tensor in self.inputs]
        constants = [numpy_helper.from_array(tensor.arrays[0], tensor.name) for tensor in self.constants]
        return _model(self.nodes, inputs, [tensor.name for tensor in outputs], constants)

    def feeds(self, number):
        return {tensor.name: tensor.arrays[number] for tensor in self.inputs}


def _model(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(
        nodes, "random", inputs, map(helper.make_empty_tensor_value_info, outputs), constants
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _evaluate(node, operands):
    """The results of one node in each run."""
    model = _model([node], [tensor.declaration(is_named=False) for tensor in operands], node.output)
    runs = [{tensor.name: tensor.arrays[number] for tensor in operands} for number in range(RUNS)]
    to_bfloat16 = node.op_type == "Cast" and helper.tensor_dtype_to_np_dtype(node.attribute[0].i) == BFLOAT16
    try:
        if not to_bfloat16 and all(tensor.dtype != BFLOAT16 for tensor in operands):
            try:
                session = onnxruntime_session(model)
                return [session.run(None, feeds) for feeds in runs]
            except runtime.NotImplemented:
                pass
        return [run(model, feeds, "ref") for feeds in runs]
    except (gk.Error, runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.RuntimeException):
        raise Rejected from None
