"""One node with its operands, and the words in which the tables of cases are written."""

import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser

from benchmarks import engines
from benchmarks.timing import check, in_turns

_random = np.random.default_rng(0)


@dataclass(frozen=True)
class Fed:
    """An input, which is made only when its case runs. All other operands are constants."""

    shape: tuple[int, ...]
    dtype: type = np.float32
    low: float | None = None
    high: float | None = None
    """Without a range, the elements are standard normal."""

    def array(self) -> np.ndarray:
        if self.low is None:
            return _random.standard_normal(self.shape, np.float32).astype(self.dtype)
        numbers = _random.uniform(self.low, self.high, self.shape)
        return (numbers if np.dtype(self.dtype).kind == "f" else np.floor(numbers)).astype(self.dtype)


@dataclass(frozen=True)
class Given:
    """An input with contents of its own."""

    contents: np.ndarray

    def array(self) -> np.ndarray:
        return self.contents


def floats(*shape: int) -> Fed:
    return Fed(shape)


def between(low: float, high: float, *shape: int) -> Fed:
    return Fed(shape, np.float32, low, high)


def indices(stop: int, *shape: int) -> Fed:
    return Fed(shape, np.int64, 0, stop)


def flags(*shape: int) -> Fed:
    return Fed(shape, np.bool_, 0, 2)


def codes(*shape: int) -> Fed:
    return Fed(shape, np.uint8, 0, 256)


def weights(*shape: int) -> np.ndarray:
    return floats(*shape).array() / np.float32(np.sqrt(max(shape)))


def small_codes(*shape: int) -> np.ndarray:
    """Of 7 bits, with which ONNX Runtime does not saturate."""
    return _random.integers(-64, 64, shape, np.int8)


class Case:
    def __init__(self, node: str, *operands: object, outputs: int = 1, tolerance: float = 1e-4) -> None:
        """`node` is the operator and its attributes, in ONNX's text syntax. None leaves an operand out."""
        self.node, self.operands, self.outputs, self.tolerance = node, operands, outputs, tolerance
        self.operator = re.split("[< ]", node)[0]

    def __str__(self) -> str:
        shown = [
            str(list(x.shape if isinstance(x, Fed) else np.shape(getattr(x, "contents", x)))).replace(" ", "")
            for x in self.operands[:2]
            if x is not None
        ]
        return (
            f"{self.node[:70].removeprefix('com.microsoft.').removeprefix('ai.onnx.ml.')} {' '.join(shown)}"
        )

    def build(self) -> tuple[bytes, dict[str, np.ndarray]]:
        """The model and its feeds. The first axis of an input is dynamic, unless its length is 1."""
        names = ['""' if x is None else f"x{n}" for n, x in enumerate(self.operands)]
        results = ", ".join(f"y{n}" for n in range(self.outputs))
        opset = 21 if "Roi" in self.operator else 23  # ONNX Runtime has those only in their older version.
        opsets = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3'
        body = f"() => ({results}) {{ {results} = {self.node}({', '.join(names)}) }}"
        model, feeds = onnx.parser.parse_model(f"<ir_version: 11, opset_import: [{opsets}]> case {body}"), {}
        for name, operand in zip(names, self.operands):
            if isinstance(operand, Fed | Given):
                feeds[name] = x = operand.array()
                shape = [f"n{n}" if n > 1 and axis == 0 else n for axis, n in enumerate(x.shape)]
                element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
                model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
            elif operand is not None:
                array = np.asarray(operand)
                array = array.astype(np.float32) if array.dtype == np.float64 else array
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return model.SerializeToString(), feeds


def measure(case: Case, threads: int, rounds: int) -> dict[str, float]:
    model, feeds = case.build()
    calls = {
        engine.__name__: engine(model, feeds, threads) for engine in (engines.graphkiln, engines.onnxruntime)
    }
    expected = engines.onnxruntime(model, feeds, 1)()  # On several threads, its scatters lose updates.
    check(str(case), calls["graphkiln"](), expected, case.tolerance)
    return in_turns(calls, rounds, turn=0.02, pause=0.05)
