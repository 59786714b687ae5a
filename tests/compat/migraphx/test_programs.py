import numpy as np
import onnx
import pytest
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln.compat import migraphx

WEIGHTS, FILTERS = normal(64, 32), normal(8, 8, 3, 3)
LAYER = parse("(float[batch, 64] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS).SerializeToString()
CPU = migraphx.get_target("cpu")
Range = migraphx.shape.dynamic_dimension


def lens(program):
    return {name: shape.lens() for name, shape in program.get_parameter_shapes().items()}


def error_of(result, expected):
    return np.linalg.norm(np.array(result) - expected) / np.linalg.norm(expected)


def test_a_whole_script(tmp_path, target, capsys, quick_tuning):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(LAYER), path, save_as_external_data=True, size_threshold=0)
    program = migraphx.parse_onnx(str(path), map_input_dims={"x": [5, 64]})
    shapes = program.get_output_shapes()
    assert not program.is_compiled()
    program.compile(migraphx.get_target(target), exhaustive_tune=True)
    migraphx.save(program, str(tmp_path / "model.mxr"), format="msgpack")
    path.unlink()
    for each in program, migraphx.load(str(tmp_path / "model.mxr"), format="msgpack"):
        params = {name: migraphx.generate_argument(s) for name, s in each.get_parameter_shapes().items()}
        (y,) = each.run(params | {"unused": 0})
        assert each.is_compiled()
        assert [y.get_shape()] == each.get_output_shapes() == shapes == [migraphx.shape(lens=[5, 32])]
        assert_close(np.array(y), np.array(params["x"]) @ WEIGHTS)
        each.get_main_module().print()
        assert "matmul" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"x": [1, 1, 3], "b": [1]}),
        ({"default_dim_value": 4}, {"x": [4, 4, 3], "b": [1]}),
        ({"dim_params": {"N": Range(2, 2)}}, {"x": [2, 1, 3], "b": [1]}),
        ({"map_input_dims": {"x": (5, np.int64(6), 7)}, "default_dim_value": 4}, {"x": [5, 6, 7], "b": [1]}),
    ],
)
def test_sizes_are_fixed_when_a_model_is_parsed(options, expected):
    model = parse("(float[N, ?, 3] x, float b) => (y) { y = Add(x, b) }").SerializeToString()
    assert lens(migraphx.parse_onnx_buffer(model, **options)) == expected


def test_arguments_by_position_are_in_the_order_of_each_function(tmp_path):
    fixed, ranged, usual = {"x": [5, 64]}, {"x": [Range(6, 6), Range(64, 64)]}, Range(1, 1)
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(LAYER), path, save_as_external_data=True, size_threshold=0)
    programs = [
        migraphx.parse_onnx(path, 0, usual, {"batch": Range(4, 4)}),
        migraphx.parse_onnx(path, 0, usual, {}, fixed),
        migraphx.parse_onnx_buffer(LAYER, 0, usual, fixed),
        migraphx.parse_onnx_buffer(path.read_bytes(), 0, usual, {}, ranged, False, False, str(tmp_path)),
        migraphx.parse_onnx_buffer(LAYER, 0, usual, {}, ranged),
        migraphx.parse_onnx_buffer(LAYER, 0, usual, {"batch": Range(4, 4)}),
        migraphx.parse_onnx_buffer(LAYER, 0, usual, {}, fixed, {}, False),
    ]
    assert [lens(program)["x"][0] for program in programs] == [4, 5, 5, 6, 6, 4, 5]


def test_shapes_and_named_sizes_are_not_taken_for_each_other():
    with pytest.raises(gk.InputError, match="as map_input_dims"):
        migraphx.parse_onnx(LAYER, 0, Range(1, 1), {"x": [5, 64]})
    with pytest.raises(gk.InputError, match="in dim_params"):
        migraphx.parse_onnx_buffer(LAYER, map_input_dims={"batch": Range(4, 4)})


def test_a_scalar_has_one_axis():
    program = migraphx.parse_onnx_buffer(parse("(float x) => (y) { y = Neg(x) }").SerializeToString())
    program.compile(CPU)
    for x in migraphx.fill_argument(program.get_parameter_shapes()["x"], 2), np.float32(2):
        (y,) = program.run({"x": x})
        assert (np.array(y).tolist(), y.get_shape()) == ([-2], program.get_output_shapes()[0])


@pytest.mark.parametrize(
    "options",
    [
        {"map_dyn_input_dims": {"x": [Range(1, 4, {2}), Range(64, 64)]}},
        {"default_dyn_dim_value": Range(1, 4, {2})},
    ],
)
def test_ranges_stay_open_and_are_saved(options):
    program = migraphx.load_buffer(migraphx.save_buffer(migraphx.parse_onnx_buffer(LAYER, **options)))
    assert not program.is_compiled()
    program.compile(CPU)
    program = migraphx.load_buffer(migraphx.save_buffer(program))
    assert program.get_output_shapes()[0].dyn_dims() == [Range(1, 4, {2}), Range(32, 32)]
    for x in normal(1, 64), normal(4, 64):
        assert_close(np.array(program.run({"x": x})[0]), x @ WEIGHTS)


def test_without_offload_copy_the_outputs_are_parameters():
    program = migraphx.parse_onnx_buffer(LAYER)
    program.compile(CPU, offload_copy=False)
    program = migraphx.load_buffer(migraphx.save_buffer(program))
    assert lens(program) == {"x": [1, 64], "main:#output_0": [1, 32]}
    arrays = {name: normal(*shape) for name, shape in lens(program).items()}
    shapes = program.get_parameter_shapes()
    program.run(
        {name: migraphx.argument_from_pointer(shapes[name], x.ctypes.data) for name, x in arrays.items()}
    )
    migraphx.gpu_sync()
    assert_close(arrays["main:#output_0"], arrays["x"] @ WEIGHTS)
    (y,) = program.run({"x": migraphx.to_gpu(migraphx.argument(arrays["x"]))})
    assert_close(np.array(migraphx.from_gpu(y)), arrays["x"] @ WEIGHTS)


def test_a_file_from_the_main_api_can_be_loaded(tmp_path):
    gk.compile(LAYER).save(tmp_path / "model.kiln")
    program, x = migraphx.load(tmp_path / "model.kiln"), normal(3, 64)
    assert program.get_parameter_shapes()["x"].dynamic()
    assert_close(np.array(program.run({"x": x})[0]), x @ WEIGHTS)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_narrow_floats_are_those_of_the_main_api(precision):
    program, x = migraphx.parse_onnx_buffer(LAYER), normal(1, 64)
    getattr(migraphx, f"quantize_{precision}")(program)
    program = migraphx.load_buffer(migraphx.save_buffer(program))
    program.compile(CPU)
    (y,) = program.run({"x": x})
    assert (
        y.tolist() == gk.compile(LAYER, precision=precision, dims={"batch": 1}).run({"x": x})["y"][0].tolist()
    )
    assert 1e-5 < error_of(y, x @ WEIGHTS) < 1e-2


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_int8_touches_only_the_instructions_that_are_named(is_calibrated):
    graph = "(float[1, 64] x, float[1, 8, 6, 6] image) => (y, z) { y = MatMul(x, w)  z = Conv(image, f) }"
    model = parse(graph, w=WEIGHTS, f=FILTERS).SerializeToString()
    program, feeds = migraphx.parse_onnx_buffer(model), {"x": normal(1, 64), "image": normal(1, 8, 6, 6)}
    params = {name: migraphx.argument(x) for name, x in feeds.items()}
    migraphx.quantize_int8(program, CPU, [params] * is_calibrated, {"dot"})
    program.compile(CPU)
    product, convolution = map(
        error_of, program.run(params), gk.compile(model, target="ref").run(feeds).values()
    )
    assert convolution < 1e-5 < product < 3e-2


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda p: p.get_main_module().add_parameter("x", migraphx.shape()), gk.UnsupportedError, "by hand"),
        (lambda p: migraphx.program().compile(CPU), gk.ModelError, "is empty"),
        (lambda p: migraphx.argument_from_pointer(migraphx.shape(), 0), gk.InputError, "address 0"),
        (lambda p: migraphx.save(p, "/"), gk.InputError, "cannot write"),
        (lambda p: migraphx.shape("text"), gk.InputError, "not known"),
        (lambda p: migraphx.get_target("fpga"), gk.UnsupportedError, "choose from"),
        (lambda p: migraphx.quantize_fp16(p, ["dot"]), gk.UnsupportedError, "must list both"),
        (lambda p: migraphx.quantize_int8(p, CPU, [], ["add"]), gk.UnsupportedError, "'add'"),
        (lambda p: migraphx.load_buffer(b"\x84\xa7version\x07"), gk.ModelError, r"\.mxr"),
        (lambda p: migraphx.parse_onnx("absent.onnx"), gk.ModelError, "cannot read 'absent.onnx'"),
        (lambda p: migraphx.parse_onnx(LAYER, map_input_dims={"x": [-1, 64]}), gk.InputError, "size -1"),
        (lambda p: migraphx.parse_onnx(LAYER, map_input_dims={"x": [1, 5]}), gk.ModelError, "MatMul"),
        (lambda p: p.run({}), gk.InputError, "must be compiled"),
        (lambda p: (p.compile(CPU), p.run({"x": normal(2, 64)})), gk.InputError, "size 2 on axis 0"),
    ],
)
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=message) as refusal:
        call(migraphx.parse_onnx_buffer(LAYER))
    assert isinstance(refusal.value, RuntimeError)


@pytest.mark.parametrize("has_symbols", [True, False])
def test_a_parsed_module_is_iterated(has_symbols):
    model = parse("(float[2, 64] x) => (y) { [product] p = MatMul(x, w) [last] y = Tanh(p) }", w=WEIGHTS)
    program = migraphx.parse_onnx_buffer(model.SerializeToString(), use_debug_symbols=has_symbols)
    main = migraphx.load_buffer(migraphx.save_buffer(program)).get_main_module()
    assert [each.name() for each in main] == ["@param", "@literal", "dot", "tanh", "@return"]
    x, weights, product, last, _ = main
    assert (product.inputs(), product.outputs(), product.shape().lens()) == ([x, weights], [last], [2, 32])
    assert_close(np.array(weights.get_literal()), WEIGHTS)
    assert main.has_debug_symbols() == has_symbols
    assert last.get_debug_symbols() == ({"last"} if has_symbols else set())
