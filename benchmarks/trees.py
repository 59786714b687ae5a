"""Times ensembles of trees beside ONNX Runtime and Treelite, which compiles each tree to C."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxmltools
import skl2onnx
import tl2cgen
import treelite
from lightgbm import LGBMClassifier
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

from benchmarks import engines
from benchmarks.timing import check, describe_machine, in_turns, milliseconds, parser, print_table

COLUMNS = 30
ROWS = 1, 1000, 10000
QUIET = {"n_jobs": 1, "random_state": 0, "verbose": -1}

ENSEMBLES = {
    "LightGBM, 500 trees of 63 leaves": (2, LGBMClassifier(n_estimators=500, num_leaves=63, **QUIET)),
    "LightGBM, 250 classes, 1,000 trees": (250, LGBMClassifier(n_estimators=4, num_leaves=15, **QUIET)),
    "random forest, 100 full trees": (3, RandomForestClassifier(100, random_state=0)),
}


def exported(fitted: LGBMClassifier | RandomForestClassifier) -> tuple[onnx.ModelProto, treelite.Model]:
    if isinstance(fitted, LGBMClassifier):
        inputs = [("X", FloatTensorType([None, COLUMNS]))]
        model = onnxmltools.convert_lightgbm(fitted, initial_types=inputs, zipmap=False)
        return model, treelite.frontend.from_lightgbm(fitted.booster_)
    model = skl2onnx.to_onnx(fitted, np.zeros((1, COLUMNS), np.float32), options={"zipmap": False})
    return model, treelite.sklearn.import_model(fitted)


def compiled(model: treelite.Model, folder: Path, threads: int) -> tl2cgen.Predictor:
    library = folder / "trees.so"
    tl2cgen.export_lib(model, "gcc", library, params={"parallel_comp": 8, "quantize": 1}, nthread=threads)
    return tl2cgen.Predictor(library, nthread=threads)


def predict(predictor: tl2cgen.Predictor, x: np.ndarray) -> np.ndarray:
    return predictor.predict(tl2cgen.DMatrix(x))[:, 0]


def rows(threads: int, rounds: int) -> Iterator[list[str]]:
    for name, (classes, estimator) in ENSEMBLES.items():
        x, y = make_classification(14000, COLUMNS, n_informative=12, n_classes=classes, random_state=0)
        x = x.astype(np.float32)
        model, trees = exported(estimator.fit(x[-4000:], y[-4000:]))
        with tempfile.TemporaryDirectory() as folder:
            predictor = compiled(trees, Path(folder), threads)
        for count in ROWS:
            file, feeds = model.SerializeToString(), {"X": x[:count]}
            calls = {e.__name__: e(file, feeds, threads) for e in (engines.graphkiln, engines.onnxruntime)}
            calls["treelite"] = partial(predict, predictor, x[:count].astype(np.float64))
            ours, theirs = calls["graphkiln"]()[1], calls["treelite"]()
            check(name, [ours, ours[:, -theirs.shape[1] :]], [calls["onnxruntime"]()[1], theirs], 1e-3)
            own, *peers = in_turns(calls, rounds).values()
            yield [name, str(count), *map(milliseconds, (own, *peers)), *(f"{t / own:.2f}" for t in peers)]


def main() -> None:
    options = parser(__doc__).parse_args()
    print(f"{describe_machine(options.threads)}. Times are in ms.\n")
    header = ["model", "rows", "graphkiln", "ONNX Runtime", "Treelite", "× ONNX Runtime", "× Treelite"]
    print_table(header, rows(options.threads, options.rounds))


if __name__ == "__main__":
    main()
