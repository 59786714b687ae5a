"""The cases in `../shared`, by the rule in the README of its `cases`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close

import graphkiln as gk

SHARED = Path(__file__).resolve().parents[2] / "shared"
GROUPS = "cases", "new-cases/wrong", "new-cases/breadth"
FOLDERS = sorted(path.parent for group in GROUPS for path in SHARED.glob(f"{group}/**/model.onnx"))
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="there is no ../shared/cases folder"))
CAUSES = {
    "broadcast_mismatch": "Add.*cannot be broadcast",
    "constant_axis_out_of_range": "axis 2 is out of range",
    "conv_group_does_not_divide": "2 groups take 4 channels",
    "conv_strides_length": "'strides'.*length 2",
    "conv_zero_stride": "'strides'.*at least 1",
    "cycle": "a cycle in the graph",
    "empty_file": "holds no ONNX graph",
    "external_data_absolute": "not inside the model's folder",
    "external_data_climbs_out": "not inside the model's folder",
    "feed_wrong_rank": "'x' has rank 3",
    "feed_wrong_static_size": "'x' has size 15",
    "gather_index_before_start": "index -11 is out of range",
    "gather_index_past_end": "index 10 is out of range",
    "gqa_heads_not_divisible": "5 query heads",
    "gqa_seqlens_beyond_cache": "beyond the cache",
    "missing_feed": "'u' is not fed",
    "not_onnx": "a web page",
    "raw_data_too_short": "'w' does not hold",
    "required_operand_missing": "'weights' is missing",
    "reshape_count_mismatch": "cannot be reshaped",
    "runtime_axis_out_of_range": "from -2 to 1, of a tensor of rank 2$",
    "scatter_nd_index_out_of_range": "index 7 is out of range",
    "truncated_file": "cut short",
    "undefined_value": "nothing defines the value 'nowhere'",
    "unknown_operator": "'NoSuchOperator'",
}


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


@pytest.mark.parametrize("folder", FOLDERS or [ABSENT], ids=lambda f: f and str(f.relative_to(SHARED)))
def test_case(folder, target):
    if (folder / "why.txt").exists():
        with pytest.raises(gk.Error, match=CAUSES.get(folder.name)):
            run_case(folder, target)
        return
    model = run_case(folder, target)
    if target == "cpu" and folder.parent.name in ("conv", "reduce", "gqa", "batched_gemm"):
        assert model.stats.host_steps == 0
