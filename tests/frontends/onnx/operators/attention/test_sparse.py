import numpy as np
import onnxruntime
import pytest
from support import assert_close, normal, onnxruntime_session, run
from support.contrib import contrib_model

import graphkiln as gk

ROWS = np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
COLUMNS = np.int32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])


def sparse_model(tokens, lengths, is_packed=False, **attributes):
    new = [normal(2, tokens, width, seed=seed) for seed, width in enumerate([64, 32, 32])]
    new = [np.concatenate(new, 2), None, None] if is_packed else new
    caches = normal(2, 2, 64, 16), normal(2, 2, 64, 16, seed=1)
    angles = (np.cos(normal(64, 8)), np.sin(normal(64, 8))) if attributes.get("do_rotary") else ()
    inputs = *new, *caches, ROWS, COLUMNS, np.int32([max(lengths)]), np.int32(lengths), *angles
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16}
    return contrib_model("SparseAttention", *inputs, outputs=3, **attributes)


def in_place_outputs(model, feeds):
    """ONNX Runtime insists that each present cache is the memory of the past one."""
    session = onnxruntime_session(model)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    ("tokens", "lengths", "options"),
    [
        (60, [60, 60], {"is_packed": True, "do_rotary": 1}),
        (1, [64, 37], {"scale": 0.4, "do_rotary": 1, "rotary_interleaved": 1}),
        (1, [50, 3], {}),
    ],
)
def test_a_prompt_and_a_step(target, tokens, lengths, options):
    """ONNX Runtime reads stray memory for an entry that is shorter than another, so each gets its own run."""
    ours = run(*sparse_model(tokens, lengths, **options), target)
    for entry, length in enumerate(lengths):
        theirs = in_place_outputs(*sparse_model(tokens, [length] * 2, **options))
        for actual, expected in zip(ours, theirs, strict=True):
            assert_close(actual[entry], expected[entry])


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ({"x5": ROWS[:, ::-1]}, "must rise"),
        ({"x6": COLUMNS + 1}, "names no block"),
        ({"x7": [65]}, "exceeds"),
    ],
)
def test_a_bad_layout_is_refused(bad, complaint):
    model, feeds = sparse_model(1, [50, 3])
    with pytest.raises(gk.Error, match=complaint):
        run(model, feeds | {name: np.int32(x) for name, x in bad.items()}, "ref")
