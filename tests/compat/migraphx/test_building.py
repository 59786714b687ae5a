import ml_dtypes
import numpy as np
import pytest
from support import assert_close, normal

import graphkiln as gk
from graphkiln.compat import migraphx
from graphkiln.compat.migraphx import op, shape
from graphkiln.compat.migraphx.operations import OPERATIONS

X, Y, IMAGE, FILTERS = normal(3, 3), normal(3, 3, seed=1), normal(1, 2, 5, 5), normal(2, 2, 2, 2)
UNIT, BITS, OTHER_BITS = abs(np.tanh(X)), (X > 0).astype(np.float32), (Y > 0).astype(np.float32)
CODES, INDICES = (X * 40).astype(np.int8), np.int32([[2, 0, 1]])
ODD = np.float32([np.nan, np.inf, -np.inf, 1e30, -2.7, 300.5])
POOL = {"lengths": [2, 2], "stride": [2, 2]}


def windows(image, size=2):
    return np.lib.stride_tricks.sliding_window_view(image, (size, size), (2, 3))


def padded(image, before, after, value=0):
    return np.pad(image, [(0, 0), (0, 0), (before, after), (before, after)], constant_values=value)


def convolved(image, filters):
    return np.einsum("nchwij,mcij->nmhw", windows(image), filters)


def scattered(combine):
    result = X.copy()
    result[INDICES[0], range(3)] = combine(result[INDICES[0], range(3)], Y[0])
    return result


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


SAME = "abs acos asin asinh atan atanh ceil cos cosh exp floor log sign sin sinh sqrt tan tanh"
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fmod": np.fmod}
BINARY |= {"min": np.minimum, "max": np.maximum}
COMBINERS = {"none": lambda _, y: y} | {name: BINARY[name] for name in ("add", "mul", "min", "max")}
CASES = [
    *((name, {}, [UNIT], getattr(np, name)(UNIT)) for name in SAME.split()),
    *((name, {}, [X, Y], function(X, Y)) for name, function in BINARY.items()),
    *(
        (name, {}, [BITS, OTHER_BITS], getattr(np, name)(BITS, OTHER_BITS).astype(np.float32))
        for name in ("equal", "greater", "less", "logical_and", "logical_or", "logical_xor")
    ),
    *(
        (f"reduce_{name}", {"axes": [-1]}, [X], getattr(X, name)(1, keepdims=True))
        for name in ("max", "mean", "min", "prod", "sum")
    ),
    *((name, {"axis": 1}, [X], getattr(X, name)(1, keepdims=True)) for name in ("argmax", "argmin")),
    *((name, {}, [ODD], getattr(np, name)(ODD)) for name in ("isinf", "isnan")),
    *((name, {}, [X], X) for name in ("identity", "contiguous")),
    *((name, {"dims": [0, 1, -1]}, [X], X[:, None]) for name in ("reshape", "reshape_lazy")),
    *((f"scatter_{name}", {}, [X, INDICES, Y[:1]], scattered(f)) for name, f in COMBINERS.items()),
    ("acosh", {}, [UNIT + 1], np.arccosh(UNIT + 1)),
    ("erf", {}, [np.float32([1])], np.float32([0.8427008])),
    ("neg", {}, [X], -X),
    ("relu", {}, [X], X.clip(0)),
    ("sigmoid", {}, [X], 1 / (1 + np.exp(-X))),
    ("recip", {}, [X], 1 / X),
    ("rsqrt", {}, [UNIT], UNIT**-0.5),
    ("nearbyint", {}, [np.float32([0.5, 1.5])], np.float32([0, 2])),
    ("not", {}, [BITS], 1 - BITS),
    ("pow", {}, [UNIT, Y], UNIT**Y),
    ("sqdiff", {}, [X, Y], (X - Y) ** 2),
    ("bitwise_and", {}, [CODES, CODES.T], CODES & CODES.T),
    ("prelu", {}, [X, Y], np.where(X < 0, X * Y, X)),
    ("leaky_relu", {"alpha": 2}, [X], np.where(X < 0, 2 * X, X)),
    ("elu", {}, [X], np.where(X < 0, np.expm1(X), X)),
    ("clip", {}, [X, -UNIT, UNIT], X.clip(-UNIT, UNIT)),
    ("where", {}, [BITS, X, Y], np.where(BITS, X, Y)),
    ("convert", {"target_type": shape.type_t.int8_type}, [ODD], np.int8([0, 127, -128, 127, -2, 127])),
    ("convert", {"target_type": 9}, [ODD], np.int64([0, 2**63 - 1, -(2**63), 2**63 - 1, -2, 300])),
    ("convert", {}, [ODD], np.float16([np.nan, 65504, -65504, 65504, -2.7, 300.5])),
    ("convert", {"target_type": 2}, [CODES], CODES.astype(np.float32)),
    ("softmax", {}, [X], softmax(X)),
    ("logsoftmax", {}, [X], np.log(softmax(X))),
    ("prefix_scan_sum", {"axis": 1, "exclusive": True}, [X], X.cumsum(1) - X),
    ("topk", {"k": 2, "largest": False}, [X], np.sort(X, 0)[:2]),
    ("flatten", {"axis": 2}, [IMAGE], IMAGE.reshape(2, 25)),
    ("transpose", {"permutation": [1, 3, 0, 2]}, [IMAGE], IMAGE.transpose(1, 3, 0, 2)),
    ("squeeze", {}, [IMAGE], IMAGE[0]),
    ("unsqueeze", {"axes": [0, -1]}, [X], X[None, ..., None]),
    ("multibroadcast", {"out_lens": [2, 3, 3]}, [X[:, :1]], np.broadcast_to(X[:, :1], (2, 3, 3))),
    ("multibroadcast", {"out_lens": [2]}, [np.float32(4)], np.float32([4, 4])),
    ("broadcast", {"axis": 0, "out_lens": [3, 3]}, [X[0]], np.broadcast_to(X[0], (3, 3)).T),
    ("slice", {"axes": [1], "starts": [-2], "ends": [9]}, [X], X[:, 1:]),
    ("step", {"axes": [0], "steps": [2]}, [X], X[::2]),
    ("reverse", {"axes": [1]}, [X], X[:, ::-1]),
    ("concat", {"axis": 1}, [X, Y, X], np.hstack([X, Y, X])),
    ("pad", {"pads": [1, 0, 0, 2], "value": 5}, [X], np.pad(X, [(1, 0), (0, 2)], constant_values=5)),
    ("gather", {"axis": 1}, [X, INDICES], X[:, INDICES]),
    ("gather", {}, [X, np.int32(-1)], X[-1]),
    ("gathernd", {}, [X, INDICES[:, :2]], X[2, :1]),
    ("dot", {}, [X, Y], X @ Y),
    ("quant_dot", {}, [CODES, CODES], CODES.astype(np.int32) @ CODES),
    ("convolution", {"padding": [1, 1]}, [IMAGE, FILTERS], convolved(padded(IMAGE, 1, 1), FILTERS)),
    ("convolution", {"stride": [2, 1]}, [IMAGE, FILTERS], convolved(IMAGE, FILTERS)[:, :, ::2]),
    (
        "quant_convolution",
        {},
        [CODES[None, None], CODES[None, None, :2, :2]],
        convolved(CODES[None, None].astype(np.int32), CODES[None, None, :2, :2]),
    ),
    (
        "convolution_backwards",
        {},
        [IMAGE, FILTERS],
        convolved(padded(IMAGE, 1, 1), FILTERS[..., ::-1, ::-1].swapaxes(0, 1)),
    ),
    ("pooling", POOL, [IMAGE], windows(IMAGE)[:, :, ::2, ::2].mean((4, 5))),
    (
        "pooling",
        POOL | {"mode": op.pooling_mode.max, "ceil_mode": True},
        [IMAGE],
        windows(padded(IMAGE, 0, 1, -9))[:, :, ::2, ::2].max((4, 5)),
    ),
    ("pooling", {"mode": 2, "dyn_global": True}, [IMAGE], np.sqrt((IMAGE**2).sum((2, 3), keepdims=True))),
]


def start(*arrays):
    program = migraphx.program()
    main, feeds = program.get_main_module(), {f"x{number}": x for number, x in enumerate(arrays)}
    args = [main.add_parameter(name, migraphx.argument(x).get_shape()) for name, x in feeds.items()]
    return program, main, args, feeds


def results(program, feeds, target="ref"):
    program.compile(migraphx.get_target(target))
    return [np.array(y) for y in program.run(feeds)]


@pytest.mark.parametrize(("name", "attributes", "arrays", "expected"), CASES, ids=[case[0] for case in CASES])
def test_an_operation(name, attributes, arrays, expected):
    program, main, args, feeds = start(*arrays)
    y = main.add_instruction(op(name, **attributes), args)
    if name == "topk":
        y = main.add_instruction(op("get_tuple_elem", index=0), [y])
    assert y.shape() == migraphx.argument(expected.copy()).get_shape()
    assert_close(results(program, feeds)[0], expected, atol=1e-5)


def test_every_operation_has_a_case():
    assert {case[0] for case in CASES} == OPERATIONS.keys()


def test_a_program_with_a_range_is_built_saved_and_changed(target):
    program, weights = migraphx.program(), X.copy()
    main, ranges = program.get_main_module(), [shape.dynamic_dimension(1, 8), shape.dynamic_dimension(3, 3)]
    x, w = main.add_parameter("x", shape(dyn_dims=ranges)), main.add_literal(weights)
    weights[:] = 0
    product = main.add_instruction(op("dot"), [x, w])
    main.add_return([main.add_instruction(op("relu"), [product]), x])
    assert product.shape().dyn_dims() == ranges
    assert [each.name() for each in main] == ["@literal", "@param", "dot", "relu", "@return"]
    assert "dot(@0,@1)" in str(program)
    for each in program, migraphx.load_buffer(migraphx.save_buffer(program)):
        assert each.get_parameter_shapes()["x"].dyn_dims() == ranges
        y, same = results(each, {"x": Y[:2]}, target)
        assert_close(y, (Y[:2] @ X).clip(0))
        assert_close(same, Y[:2])
    main.replace_return([product])
    assert not program.is_compiled()
    assert_close(results(program, {"x": Y}, target)[0], Y @ X)


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch(target, condition):
    program, main, (flag, x), feeds = start(np.bool_(condition), X)
    first, second = program.create_module("first"), program.create_module("second")
    first.add_return([first.add_instruction(op("add"), [x, first.add_literal(Y)])])
    second.add_return([x])
    chosen = main.add_instruction(op("if"), [flag], [first, second])
    main.add_return([main.add_instruction(op("get_tuple_elem", index=0), [chosen])])
    assert_close(results(program, feeds, target)[0], X + Y if condition else X)
    with pytest.raises(gk.UnsupportedError, match="cannot change"):
        second.replace_return([flag])


def test_debug_symbols_are_added_and_removed():
    _, main, (x,), _ = start(X)
    main.add_debug_symbols(x, {"a"})
    main.add_debug_symbols(x, {"b"})
    assert (main.has_debug_symbols(), x.get_debug_symbols()) == (True, {"a", "b"})
    main.remove_debug_symbols(x)
    assert not main.has_debug_symbols()


@pytest.mark.parametrize(
    ("name", "attributes", "arrays", "message"),
    [
        ("add", {}, [X, X[:1]], "Use multibroadcast"),
        ("add", {}, [X, CODES], "Use convert"),
        ("add", {}, [X, X.astype(ml_dtypes.float8_e5m2)], "Use convert"),
        ("add", {}, [X], "does not take 1 operands"),
        ("add", {"axis": 1}, [X, X], r"and not \['axis'\]"),
        ("lstm", {}, [X], "no operation 'lstm'"),
        ("dot", {}, [X, X[:2]], "dot: "),
        ("dot", {}, [X[None], X], "differ"),
        ("reshape", {"dims": [4]}, [X], r"reshape\[dims=\[4\]\]: "),
        ("reshape", {"dims": [4.5, 2]}, [X], "not valid"),
        ("reduce_sum", {}, [X], "needs 'axes'"),
        ("multibroadcast", {"out_lens": [1, 3]}, [X], "cannot be broadcast"),
        ("broadcast", {"axis": 1, "out_lens": [3, 3]}, [X], "cannot be broadcast"),
        ("pad", {"pads": [1] * 4, "mode": 1}, [X], "constant"),
        ("pooling", {"stride": [3, 3], "ceil_mode": True}, [IMAGE], "no window may start"),
        ("convolution", {"padding_mode": 1}, [IMAGE, FILTERS], "must be 0"),
        ("get_tuple_elem", {}, [X], "one tuple"),
        ("if", {}, [X], "two modules"),
    ],
)
def test_a_bad_instruction_is_refused_and_leaves_no_trace(name, attributes, arrays, message):
    program, main, args, feeds = start(*arrays)
    with pytest.raises(gk.Error, match=message) as refusal:
        main.add_instruction(op(name, **attributes), args)
    assert isinstance(refusal.value, RuntimeError)
    main.add_return(args[:1])
    assert_close(results(program, feeds)[0], arrays[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda main, x: main.add_parameter("x0", shape()), "already"),
        (lambda main, x: main.add_parameter("y"), "missing a required argument"),
        (lambda main, x: main.add_return(start(X)[2]), "belongs to another"),
        (lambda main, x: main.add_return(x), "list of instructions"),
        (lambda main, x: main.add_instruction("relu", [x]), "needs an operation"),
        (lambda main, x: (main.add_return([x]), main.add_instruction(op("relu"), [x])), "has returned"),
    ],
)
def test_misuse_of_a_module(call, message):
    _, main, (x,), _ = start(X)
    with pytest.raises(gk.InputError, match=message):
        call(main, x)
