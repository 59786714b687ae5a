"""Runs models with over 2 GB of external data, and tensors of over 2³¹ elements. It needs 8 GB of memory."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import graphkiln as gk
from benchmarks.graphs import graph
from benchmarks.timing import check, describe_machine, parser, print_table

PROGRAM = """
import sys, numpy as np, graphkiln as gk
folder, threads = sys.argv[1:]
y = gk.compile(f"{folder}/model.onnx", threads=int(threads)).run({"x": np.load(f"{folder}/x.npy")})["y"]
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
np.save(f"{folder}/y.npy", y)
"""


class Writer:
    """Writes a model a weight at a time, and works out its answer on the way."""

    def __init__(self, folder: Path, width: int) -> None:
        self.folder, self.nodes, self.weights = folder, [], []
        self.draws = np.random.default_rng(0)
        self.values = {"x": self.draws.normal(size=(2, width)).astype(np.float32)}
        (folder / "data").write_bytes(b"")

    def product(self, left: str, columns: int, transposed: bool = False) -> str:
        depth, name = self.values[left].shape[1], f"w{len(self.weights)}"
        weights = self.draws.random((columns, depth) if transposed else (depth, columns), np.float32)
        weights -= 0.5
        weights *= (12 / depth) ** 0.5
        tensor = onnx.TensorProto(name=name, dims=weights.shape, data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        with (self.folder / "data").open("ab") as file:
            for key, value in ("location", "data"), ("offset", file.tell()), ("length", weights.nbytes):
                tensor.external_data.add(key=key, value=str(value))
            file.write(weights)
        self.weights.append(tensor)
        operator = "Gemm<transB = 1>" if transposed else "MatMul"
        return self.node(
            f"{operator}({left}, {name})", self.values[left] @ (weights.T if transposed else weights)
        )

    def node(self, text: str, value: np.ndarray) -> str:
        self.values[name := f"v{len(self.nodes)}"] = value
        self.nodes.append(f"{name} = {text}")
        return name

    def finish(self, last: str) -> np.ndarray:
        header = f"(float[n, {self.values['x'].shape[1]}] x) => (y)"
        model = onnx.load_from_string(graph(f"{header} {{ {' '.join(self.nodes)} y = Identity({last}) }}"))
        model.graph.initializer.extend(self.weights)
        (self.folder / "model.onnx").write_bytes(model.SerializeToString())
        np.save(self.folder / "x.npy", self.values["x"])
        return self.values[last]


def layers(writer: Writer) -> str:
    """Two products of each layer share their left side, as in a language model."""
    x = "x"
    for _ in range(16):
        gate, up = writer.product(x, 6000), writer.product(x, 6000)
        top = writer.node(f"Max({gate}, {up})", np.maximum(writer.values[gate], writer.values[up]))
        x = writer.product(top, 2048, transposed=True)
    return x


def peaks(threads: int) -> Iterator[list[str]]:
    for name, build in {"48 matrices": layers, "one matrix": lambda w: w.product("x", 288_000)}.items():
        with tempfile.TemporaryDirectory() as temporary:
            writer = Writer(folder := Path(temporary), 2048)
            expected, size = writer.finish(build(writer)), (folder / "data").stat().st_size
            ratios = []
            for megabytes in "8000", "8000", "0":
                cache = {"GRAPHKILN_CACHE": str(folder / "cache"), "GRAPHKILN_CACHE_MB": megabytes}
                command = [sys.executable, "-c", PROGRAM, folder, str(threads)]
                ratios.append(1024 * int(subprocess.check_output(command, env=os.environ | cache)) / size)
                check(name, [np.load(folder / "y.npy")], [expected], 1e-4)
            yield [name, f"{size / 1e9:.2f}", *(f"{ratio:.2f}" for ratio in ratios)]


def long_tensors(threads: int) -> Iterator[list[str]]:
    """The default tests read such tensors. To write them takes real memory."""
    rows, columns = 2**15 + 3, 2**16 + 1
    column, row = (np.random.default_rng(n).integers(0, 100, n, np.uint8) for n in (rows, columns))
    column, row = column[:, None], row[None]
    cases = {
        "Add": ("y = Add(a, b)", lambda at: column[at] + row),
        "Concat": (
            "s = Add(a, b) y = Concat<axis = 1>(s, a)",
            lambda at: np.c_[column[at] + row, column[at]],
        ),
        "MatMul": (
            "f = Cast<to = 1>(a) g = Cast<to = 1>(b) p = MatMul(f, g) m = Min(p, top) y = Cast<to = 2>(m)",
            lambda at: np.minimum(column[at] * row.astype(int), 255),
        ),
    }
    for name, (nodes, expected) in cases.items():
        source = graph(f"(uint8[m, 1] a, uint8[1, n] b) => (y) {{ {nodes} }}", top=np.float32(255))
        y = gk.compile(source, threads=threads).run({"a": column, "b": row})["y"]
        sample = np.r_[:rows:101, rows - 9 : rows]
        check(name, [y[sample]], [expected(sample)], 0)
        yield [name, f"{y.size:,}"]
        del y


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(f"{describe_machine(options.threads)}. Peaks of resident memory are multiples of the size.\n")
    print_table(["weights", "size, GB", "empty cache", "warm cache", "no cache"], peaks(options.threads))
    print()
    print_table(["right answer from", "elements"], long_tensors(options.threads))
