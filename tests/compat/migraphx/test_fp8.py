import ml_dtypes
import numpy as np
import pytest
from support import assert_close, normal, parse

from graphkiln.compat import migraphx

X, WEIGHTS = normal(4, 64), normal(64, 32)


def rounded(x, reach):
    scale = reach / np.float32(448)
    return (x / scale).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale


@pytest.mark.parametrize("is_calibrated", [True, False])
@pytest.mark.parametrize("opset", [9, 21])
def test_the_operands_of_a_product_are_rounded(target, is_calibrated, opset):
    model = parse("(float[4, 64] x) => (y, z) { y = MatMul(x, w)  z = Neg(x) }", opset, w=WEIGHTS)
    program, t = migraphx.parse_onnx_buffer(model.SerializeToString()), migraphx.get_target(target)
    migraphx.quantize_fp8(program, t, [{"x": np.full_like(X, 1.5)}] * is_calibrated)
    program.compile(t)
    y, z = map(np.array, program.run({"x": X}))
    reach = np.float32(1.5) if is_calibrated else abs(X).max()
    assert_close(y, rounded(X, reach) @ rounded(WEIGHTS, abs(WEIGHTS).max()))
    assert_close(z, -X)


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_autocast_gives_float_parameters_and_results(target, kind):
    program, dtype = migraphx.program(), getattr(ml_dtypes, f"float8_{kind}")
    main = program.get_main_module()
    x, y = (main.add_parameter(name, migraphx.shape(f"fp8{kind}_type", [64])) for name in "xy")
    main.add_return([main.add_instruction(migraphx.op("add"), [x, y]), x])
    migraphx.autocast_fp8(program)
    assert [*program.get_parameter_shapes().values(), *program.get_output_shapes()] == [
        migraphx.shape(lens=[64])
    ] * 4
    program.compile(migraphx.get_target(target))
    total, same = map(np.array, program.run({"x": X[0], "y": X[1]}))
    narrow = X.astype(dtype)
    assert_close(total, (narrow[0] + narrow[1]).astype(np.float32))
    assert_close(same, narrow[0].astype(np.float32))
