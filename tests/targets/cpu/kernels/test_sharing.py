import itertools
from unittest import mock

import numpy as np
import onnx
import pytest
from support import assert_close, normal, parse, run
from support.plans import planned
from support.processors import WIDEST

import graphkiln as gk
from benchmarks.graphs import REPETITIVE
from graphkiln.ir.size import weight_of
from graphkiln.planner.ir.forms import LONG_K, Outline
from graphkiln.targets.cpu import kernels
from graphkiln.targets.cpu.llvm.object_code import with_callees


def functions(model):
    return len(
        with_callees([code.function for code in kernels.emit_all(planned(model).kernels, WIDEST).values()])
    )


def side_by_side(nodes, shapes, constants):
    """The same nodes for each shape of `x#`, with `#` standing for its number. Gives the feeds too."""
    numbers = range(len(shapes))
    inputs = ", ".join(f"float{['n', *shape]} x{n}".replace("'", "") for n, shape in enumerate(shapes))
    body = " ".join(nodes.replace("#", str(n)) for n in numbers)
    weights = {f"{name}{n}": array for n in numbers for name, array in constants(*shapes[n]).items()}
    model = parse(f"({inputs}) => ({', '.join(f'y{n}' for n in numbers)}) {{ {body} }}", **weights)
    return model, {f"x{n}": normal(2, *shape, seed=n) for n, shape in enumerate(shapes)}


IMAGES = [(16, 12, 12), (48, 20, 9), (64, 10, 30), (64, 17, 17), (32, 40, 40), (24, 11, 13), (40, 9, 9)]
ROWS = [(9, 17), (12, 64), (30, 128), (11, 33), (70, 50), (10, 16)]
LAYERS = {
    "matmul": (
        "p# = MatMul(x#, w#) y# = Tanh(p#)",
        ROWS,
        lambda _, k: {"w": normal(k, 3 * k) / k},
    ),
    "winograd": (
        "c# = Conv<pads = [1, 1, 1, 1]>(x#, w#) y# = Add(c#, x#)",
        IMAGES,
        lambda c, *_: {"w": normal(c, c, 3, 3) / c},
    ),
    "strided": (
        "y# = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x#, w#)",
        [(32, 20, 20), (48, 23, 30), (64, 19, 27), (128, 40, 22), (144, 21, 21), (160, 24, 38)],
        lambda c, *_: {"w": normal(128, c, 3, 3) / c},
    ),
    "depthwise": (
        "e# = Conv(x#, w#) y# = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(e#)",
        [(16, 16, 16), (20, 24, 24), (32, 9, 16), (17, 9, 24), (25, 12, 12)],
        lambda c, *_: {"w": normal(12 * c, c, 1, 1) / c},
    ),
    "pad and transpose": (
        "p# = Pad(x#, w#) y# = Transpose<perm = [0, 2, 1]>(p#)",
        ROWS,
        lambda m, k: {"w": [0, m % 5 + 1, k % 7 + 1, 0, 2, m]},
    ),
    "gather": (
        "y# = Gather<axis = 1>(x#, w#)",
        ROWS,
        lambda m, _: {"w": np.arange(-m, m)[::-1] * 3 % (2 * m) - m},
    ),
    "normalise": ("y# = Softmax(x#)", [(9, 100), (20, 100), (13, 100), (13, 70)], lambda *_: {}),
}


@pytest.mark.parametrize("name", REPETITIVE)
def test_more_layers_of_a_kind_need_no_more_functions(name):
    few, many = (functions(onnx.load_from_string(REPETITIVE[name](count)[0])) for count in (12, 40))
    assert many <= few <= 6


def test_tables_of_any_size_share_their_functions():
    def model(count):
        shapes = [(33 + n,) for n in range(count)]
        nodes = "i# = Cast<to = 7>(x#) m# = Min(i#, w#) y# = Gather(v#, m#)"
        return side_by_side(nodes, shapes, lambda n: {"v": normal(n + 40), "w": np.int64(n)})[0]

    assert functions(model(3)) == functions(model(12))


@pytest.mark.parametrize("name", LAYERS)
def test_a_shared_function_gives_each_kernel_the_bits_of_its_own(name, monkeypatch):
    model, feeds = side_by_side(*LAYERS[name])
    shared, count = run(model, feeds), functions(model)
    for ours, expected in zip(shared, run(model, feeds, "ref"), strict=True):
        assert_close(ours, expected, atol=1e-4)
    numbers = itertools.count()

    def unlike_any_other(kernel):
        outline = Outline(kernel)
        outline.rows.insert(-1, (int, next(numbers)))
        return outline

    monkeypatch.setattr(kernels, "Outline", unlike_any_other)
    assert functions(model) > count
    for ours, own in zip(shared, run(model, feeds), strict=True):
        np.testing.assert_array_equal(ours, own)


def test_gemms_share_a_function_whether_or_not_their_weights_stay_in_the_cache():
    def model(*columns):
        shapes = [(9 + n, 64) for n in range(len(columns))]
        return side_by_side("y# = MatMul(x#, w#)", shapes, lambda m, k: {"w": normal(k, columns[m - 9])})

    mixed, feeds = model(128, 64 * (WIDEST.blocking.resident_bytes // (4 * 64 * 64) + 1))
    assert functions(mixed) == functions(model(128)[0])
    for ours, expected in zip(run(mixed, feeds), run(mixed, feeds, "ref"), strict=True):
        assert_close(ours, expected, atol=1e-4)


@pytest.mark.parametrize(("channels", "shares"), [(LONG_K, True), (LONG_K // 2, False)])
def test_only_a_long_gemm_divides_by_a_width_that_it_is_given(channels, shares):
    def count(*widths):
        nodes = "c# = Relu(x#) d# = Conv<strides = [2, 2]>(c#, w#) y# = GlobalAveragePool(d#)"
        shapes = [(channels, 20, width) for width in widths]
        model, _ = side_by_side(nodes, shapes, lambda c, *_: {"w": normal(64, c, 1, 1)})
        codes = kernels.emit_all(planned(model).kernels, WIDEST)
        return len({code.function.name for kernel, code in codes.items() if kernel.kind == "conv"})

    assert count(22, 26, 30) == (1 if shares else 3)


def test_a_shared_function_reports_the_node_and_the_length_of_the_launch():
    graph = "(int64[n] i, int64[n] j) => (a, b) { [first] a = Gather(v, i) [second] b = Gather(w, j) }"
    source = parse(graph, v=normal(20), w=normal(30))
    assert functions(source) == 1
    model = gk.compile(source)
    model.run({"i": np.array([19]), "j": np.array([29])})
    with pytest.raises(gk.InputError, match=r"first.*index 20 .* length 20"):
        model.run({"i": np.array([20]), "j": np.array([20])})
    with pytest.raises(gk.InputError, match=r"second.*index -31 .* length 30"):
        model.run({"i": np.array([0]), "j": np.array([-31])})


def test_each_form_is_emitted_once(monkeypatch):
    spy = mock.Mock(wraps=kernels.emit_loop_nest)
    monkeypatch.setitem(kernels._GENERATORS, kernels.LoopNest, spy)
    functions(onnx.load_from_string(REPETITIVE["concat-1000"](30)[0]))
    assert spy.call_count == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_the_offsets_in_a_concatenation_of_many_lengths_stay_short(axis):
    names = [f"x{n}" for n in range(90)]
    inputs = ", ".join(f"float[{f'3, n{name}' if axis else f'n{name}, 3'}] {name}" for name in names)
    model = parse(f"({inputs}) => (y) {{ y = Concat<axis = {axis}>({', '.join(names)}) }}")
    copies = [kernel for kernel in planned(model).kernels if kernel.store.dtype == np.float32]
    assert max(weight_of(kernel.store.offset) for kernel in copies) < 40
    parts = [np.moveaxis(normal(n % 5, 3, seed=n), 0, axis) for n in range(len(names))]
    np.testing.assert_array_equal(run(model, dict(zip(names, parts)))[0], np.concatenate(parts, axis))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("length", [0, 1, 5, 11, 12])
def test_a_split_may_leave_its_last_parts_empty(target, length, symbolic):
    x, chunk = normal(2, length), -(-length // 6)
    names = ", ".join(f"y{n}" for n in range(6))
    header = f"(float[2, {'m' if symbolic else length}] x) => ({names})"
    model = parse(f"{header} {{ {names} = Split<axis = 1, num_outputs = 6>(x) }}")
    for n, part in enumerate(run(model, {"x": x}, target)):
        np.testing.assert_array_equal(part, x[:, n * chunk : (n + 1) * chunk], strict=True)
