from support import parse

import graphkiln as gk


def test_a_program_prints_its_instructions():
    program = gk.parse_onnx(parse("(float[N] x) => (y) { y = Exp(x) }"))
    assert [str(spec) for spec in program.inputs + program.outputs] == ["x: float32[N]", "y: float32[N]"]
    assert "map{exp}(%0) : float32[N]" in str(program)


def test_a_size_that_depends_on_data_has_no_name():
    assert gk.parse_onnx(parse("(bool[N] x) => (y) { y = NonZero(x) }")).outputs[0].shape == (1, None)


def test_a_program_that_needs_feeds_says_so():
    program = gk.parse_onnx(parse("(float[] x) => (y) { y = Exp(x) }"))
    assert program.outputs[0].shape is None
    assert "depend on the feeds" in str(program)
