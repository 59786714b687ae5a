"""The cases in `../shared/cases`, by the rule in the README there."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close

import graphkiln as gk

CASES = Path(__file__).resolve().parents[2] / "shared" / "cases"
FOLDERS = sorted(path.parent for path in CASES.glob("**/model.onnx"))
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="there is no ../shared/cases folder"))


def tensors(data_set, pattern):
    protos = (onnx.load_tensor(path) for path in sorted(data_set.glob(pattern)))
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


def run_case(folder, target):
    model = gk.compile(folder / "model.onnx", target=target)
    for data_set in sorted(folder.glob("test_data_set_*")):
        outputs = model.run(tensors(data_set, "input_*.pb"))
        for name, expected in tensors(data_set, "output_*.pb").items():
            rtol, atol = (1e-3, 1e-4) if np.dtype(expected.dtype).itemsize >= 4 else (2e-2, 2e-2)
            assert_close(outputs[name], expected, rtol, atol)
    return model


@pytest.mark.parametrize("folder", FOLDERS or [ABSENT], ids=lambda f: f and str(f.relative_to(CASES)))
def test_case(folder, target):
    if (folder / "why.txt").exists():
        with pytest.raises(gk.Error):
            run_case(folder, target)
        return
    model = run_case(folder, target)
    if target == "cpu" and folder.parent.name in ("conv", "reduce", "gqa", "batched_gemm"):
        assert model.stats.host_steps == 0
