import numpy as np
import pytest
from support import assert_close, assert_native, node_model, onnxruntime_outputs, run_node

import graphkiln as gk


def detections(images, classes, count):
    """Crowded boxes, and scores with many ties."""
    rng = np.random.default_rng([images, classes, count])
    return rng.random((images, count, 4), np.float32), np.float32(
        rng.integers(0, 20, (images, classes, count)) / 20
    )


@pytest.mark.parametrize("centered", [0, 1])
def test_like_onnxruntime_with_one_compilation(target, centered):
    inputs = *detections(1, 1, 1), np.int64(1), np.float32(0), np.float32(0)
    source, _ = node_model("NonMaxSuppression", *inputs, center_point_box=centered, symbolic=True)
    model = gk.compile(source, target=target)
    for shape, most, overlap, lowest in [
        ((2, 3, 50), 5, 0.3, 0.5),
        ((1, 2, 37), 2**63 - 1, 0.5, -1),
        ((1, 1, 9), 3, 0, 0.99),
        ((1, 2, 9), 0, 0.5, 0),
        ((2, 2, 0), 4, 0.5, 0),
    ]:
        values = *detections(*shape), np.array(most), np.array(overlap, "f"), np.array(lowest, "f")
        feeds = {f"x{n}": value for n, value in enumerate(values)}
        assert_close(model.run(feeds)["y0"], *onnxruntime_outputs(source, feeds))
    assert_native(model, target)


def test_without_a_threshold_every_score_but_nan_counts(target):
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5], [4, 4, 4, 4]]])
    scores = np.float32([[[1, np.nan, -np.inf, -3]]])
    assert run_node(target, "NonMaxSuppression", boxes, scores, [9])[:, 2].tolist() == [0, 3, 2]


def test_by_default_nothing_is_selected(target):
    assert run_node(target, "NonMaxSuppression", *detections(1, 1, 3)).shape == (0, 3)


def test_boxes_and_scores_must_match():
    with pytest.raises(gk.ModelError, match=r"NonMaxSuppression 'node'.*\[B, N, 4\]"):
        run_node("ref", "NonMaxSuppression", detections(1, 1, 3)[0], detections(1, 1, 4)[1])
