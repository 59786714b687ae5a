"""The subcommands that run nothing: params, read, compile and onnx."""

import numpy as np
import pytest
from support import normal

PAIR = "(float[N, S] a, float[N, S] b, float[?, 2] c) => (y) { y = Add(a, b) }"


@pytest.mark.parametrize(
    ("flags", "shape", "last"),
    [
        ("", "[N, S]", "[?, 2]"),
        ("--batch 4", "[4, S]", "[4, 2]"),
        ("--dim-param @S 7", "[N, 7]", "[?, 2]"),
        ("--dim-param S 7 @N 0 --batch 3", "[0, 7]", "[3, 2]"),
        ("--input-dim @a 5 6", "[5, 6]", "[?, 2]"),
        ("--input-dim @b 5 6 @c 1 2", "[5, 6]", "[1, 2]"),
        ("--input-dim @b 5 6 --input-dim @c 1 2", "[5, 6]", "[1, 2]"),
    ],
)
def test_params_shows_the_sizes_that_flags_fix(graphkiln, save, flags, shape, last):
    save(PAIR)
    assert graphkiln(f"params {flags} model.onnx").out.splitlines() == [
        f"input  a: float32{shape}",
        f"input  b: float32{shape}",
        f"input  c: float32{last}",
        f"output y: float32{shape}",
    ]


def test_a_batch_that_cannot_be_set_is_refused(graphkiln, save):
    save("(float[1, S] x) => (y) { y = Neg(x) }")
    assert "--batch has nothing to set" in graphkiln("params model.onnx --batch 8").err


def test_read_shows_what_the_passes_did(graphkiln, save):
    save("(float[B, 5, K] x) => (y) { y = MatMul(x, w) }", w=normal(8, 3))
    plain, optimized = (graphkiln(f"read model.onnx {flag}").out.splitlines() for flag in ("", "--optimize"))
    assert plain[0] == optimized[0] == "assume 8 == K"
    assert [line.split(" : ")[1] for line in plain if "matmul" in line] == ["float32[B, 5, 3]"]
    assert [line.split(" : ")[1] for line in optimized if "matmul" in line] == ["float32[5*B, 3]"]


def test_read_takes_a_call_where_the_program_depends_on_one(graphkiln, save):
    save("(float[N, M] x) => (y) { y = Squeeze(x) }")
    np.save("x.npy", normal(4, 1))
    assert "reshape{[M]}" in graphkiln("read model.onnx").out
    assert "reshape{[N]}" in graphkiln("read model.onnx x.npy").out


def test_compile_counts_the_steps_and_can_print_them(graphkiln, save):
    save("(float[N, 8] x) => (z) { y = MatMul(x, w) z = Relu(y) }", w=normal(8, 32))
    assert graphkiln("compile model.onnx").out.endswith(" s: 1 native steps, 0 host steps\n")
    assert "return output2 : float32[6, 32]" in graphkiln("compile model.onnx --plan --batch 6").out


def test_compile_makes_up_a_call_if_the_model_needs_one(graphkiln, save):
    save("(float[N, M] x) => (z) { y = Squeeze(x) z = Neg(y) }")
    status, out, err = graphkiln("compile model.onnx")
    assert (status, err) == (0, "Made up x: float32[1, 32]\n") and "1 native steps" in out


def test_onnx_lists_the_operators(graphkiln):
    names = graphkiln("onnx --list").out.splitlines()
    assert {"Conv", "MatMul"} < set(names) and names == sorted(names)


def test_version(graphkiln):
    status, out, _ = graphkiln("--version")
    assert status == 0 and out.startswith("graphkiln 0.")
