"""The moves by which a random graph grows. Each proposes a few nodes for tensors that the graph has."""

from contextlib import suppress

import numpy as np
from onnx import helper

from support.graphs import BFLOAT16, Graph, Rejected, fixed, is_fixed
from support.views import END

FLOATS = [np.float32] * 8 + [np.float16, np.float64, BFLOAT16]
TYPES = [*FLOATS, np.int32, np.int64, np.int8, np.uint8, np.bool_]
_MOVES = []
ANCHORS = []


def random_graph(seed):
    g = Graph(seed)
    while not g.inputs:
        _attempt(g, _start)
    moves = g.rng.randint(2, 10)
    while moves:
        moves -= _attempt(g, g.rng.choice(_MOVES))
    return g


def graph_of_views(seed):
    """One kind of anchor, the seed's turn, with a chain of views in front of nearly every operand."""
    g = Graph(seed, views=0.85)
    while not _attempt(g, _start_round, ANCHORS[seed % len(ANCHORS)]):
        pass
    if g.rng.random() < 0.4:
        _attempt(g, _epilogue)
    return g


def _epilogue(g, rng):
    """Views of an anchor's result, and of what is added to it."""
    x = g.operand(g.results[-1])
    g.add("Add", x, g.operand(g.fresh(x.shape, x.dtype)))


def _start(g, rng):
    g.fresh([g.size() for _ in range(rng.choice([1, 2, 2, 3, 3, 4, 4]))], rng.choice(TYPES), is_fed=True)


def _start_round(g, rng):
    """An open batch, and sizes with many factors, of which one may be open and large."""
    if rng.random() < 0.35:
        shape = [fixed(rng.choice([2, 3, 4])) for _ in range(rng.choice([2, 3]))]
        shape[rng.choice([-1, -1, 1])] = g.varying([12, 1200, 1992, 4992])
    else:
        shape = [fixed(rng.choice([4, 6, 8, 8, 12, 16])) for _ in range(rng.choice([2, 3, 4, 4]))]
        if rng.random() < 0.25:
            shape[rng.randrange(len(shape))] = g.varying([4, 8, 12, 24])
    if rng.random() < 0.8:
        shape[0] = g.varying([1, 2, 3, 5])
    g.fresh(shape, rng.choice(TYPES), is_fed=True)


def _attempt(g, *moves):
    """Make all of the moves or none."""
    lists = g.inputs, g.constants, g.nodes, g.results
    lengths = [len(items) for items in lists]
    try:
        for each in moves:
            each(g, g.rng)
    except Rejected:
        for items, length in zip(lists, lengths):
            del items[length:]
        return False
    return True


def move(weight, is_anchor=False):
    def register(function):
        _MOVES.extend([function] * weight)
        if is_anchor:
            ANCHORS.append(function)
        return function

    return register


def exact(x):
    return not x.precision


def number(x):
    return x.dtype != np.bool_


def with_axis(g, suits=lambda x: True):
    x = g.pick(lambda x: x.rank > 0 and suits(x))
    return x, g.rng.choice([-1, g.rng.randrange(x.rank)])


def like(g, x, shape):
    """A tensor of this shape and the type of `x`: an earlier one, a constant or a new input."""
    if g.rng.random() < 0.6:
        with suppress(Rejected):
            return g.pick(
                lambda y: (y.dtype, y.shape) == (x.dtype, shape) and (y is not x or g.rng.random() < 0.2)
            )
    return g.fresh(shape, x.dtype, is_fed=g.rng.random() < 0.15)


def partner(g, x):
    """A tensor that broadcasts with `x`."""
    rng = g.rng
    if rng.random() < 0.3:
        return g.pick(lambda y: y.dtype == x.dtype and y is not x)
    kept = rng.choice([0, 0.5, 1])
    shape = [
        g.size() if n == fixed(1) and rng.random() < 0.2 else n if rng.random() < kept else fixed(1)
        for n in x.shape
    ]
    return like(g, x, shape[rng.choice([0, rng.randint(0, x.rank)]) :])


def changed(shape, axis, *sizes):
    axis %= len(shape)
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


# ---------------------------------------------------------------- pointwise


@move(4)
def unary(g, rng):
    g.add(rng.choice(["Neg", "Abs", "Relu", "Identity", "Not"]), g.pick())


@move(2)
def smooth(g, rng):
    name = rng.choice(["Tanh", "Sigmoid", "Erf", "Gelu", "Softplus", "Sin", "LeakyRelu", "HardSwish"])
    g.add(name, g.pick(lambda x: x.is_float), rounds=True)


@move(10)
def binary(g, rng):
    x = g.pick()
    names = ["Add", "Add", "Sub", "Mul", "Mul", "Min", "Max"] if number(x) else ["And", "Or", "Xor"]
    g.add(rng.choice(names), *rng.sample([x, partner(g, x)], 2))


@move(1)
def divide(g, rng):
    x = g.pick(lambda x: number(x) and exact(x))
    g.add("Div" if x.is_float else rng.choice(["Div", "Mod"]), x, g.fresh([], x.dtype, low=1), rounds=True)


@move(2)
def where(g, rng):
    x = g.pick(exact)
    if not exact(other := partner(g, x)):
        raise Rejected
    condition = g.add(rng.choice(["Less", "Equal", "GreaterOrEqual"]), x, other) if number(x) else x
    y = g.pick(number)
    g.add("Where", condition, *rng.sample([y, partner(g, y)], 2))


@move(3)
def cast(g, rng):
    x = g.pick()
    to = np.dtype(rng.choice(TYPES if exact(x) else FLOATS))
    if x.is_float and to.name.endswith("int8"):  # Out of range, the result is not defined.
        raise Rejected
    g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(to))


# ---------------------------------------------------------------- products


def wide_enough(x):
    return x.is_float or x.dtype.itemsize >= 4


@move(6, is_anchor=True)
def matmul(g, rng):
    x = g.pick(lambda x: x.rank > 0 and wide_enough(x))
    batch = [rng.choice([n, fixed(1)]) for n in x.shape[:-2]] if rng.random() < 0.3 else []
    if x.rank > 1 and rng.random() < 0.2:
        g.anchor("MatMul", like(g, x, [*batch, g.size(), x.shape[-2]]), x)
        return
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        y = g.anchor("MatMul", x, like(g, x, [*batch, x.shape[-1], g.size(0.15)]))
        if rng.random() < 0.5:
            g.add("Add", *rng.sample([y, g.fresh(y.shape[-1:], x.dtype)], 2))


@move(1, is_anchor=True)
def gemm(g, rng):
    x, columns = g.pick(lambda x: x.rank == 2 and x.is_float), g.size(0.2)
    left, right = rng.randint(0, 1), rng.randint(0, 1)
    weights = like(g, x, [x.shape[1 - left], columns][:: 1 - 2 * right])
    g.anchor(
        "Gemm",
        x,
        weights,
        g.fresh([columns], x.dtype),
        transA=left,
        transB=right,
        beta=-2.0,
        rounds=x.dtype.itemsize < 4,
    )


@move(2, is_anchor=True)
def attention(g, rng):
    queries = g.pick(lambda x: x.rank >= 2 and x.is_float and x.peak < 30)
    length, batch = g.size(0.7), [rng.choice([n, n, fixed(1)]) for n in queries.shape[:-2]]
    keys = g.operand(like(g, queries, [*batch, length, queries.shape[-1]]))
    keys = g.add("Transpose", keys, perm=[*range(keys.rank - 2), keys.rank - 1, keys.rank - 2])
    scores = g.add(
        "Mul", g.add("MatMul", g.operand(queries), keys), g.argument(0.25, queries.dtype), rounds=True
    )
    if rng.random() < 0.5:
        scores = g.add("Add", scores, g.operand(partner(g, scores)))
    values = g.operand(like(g, queries, [*batch, length, g.size(0.1)]))
    g.add("MatMul", g.add("Softmax", scores, rounds=True), values)


def image(g):
    return g.pick(
        lambda x: x.rank >= 3 and x.is_float and is_fixed(x.shape[1]) and 0 not in sum(x.shape[1:], ())
    )


def window(g, x):
    taps = g.rng.choices([1, 1, 2, 3, 3], k=x.rank - 2)
    pads = [g.rng.randrange(n) for n in taps * 2]
    return {"kernel_shape": taps, "pads": pads, "strides": g.rng.choices([1, 1, 2], k=len(taps))}


def fits(x, attributes):
    return all(min(size) >= taps for size, taps in zip(x.shape[2:], attributes["kernel_shape"]))


@move(6, is_anchor=True)
def convolution(g, rng):
    x = image(g)
    channels, attributes = x.shape[1][0], window(g, x)
    group = rng.choice([1, 1, *[n for n in (2, 3, channels) if channels % n == 0]])
    maps, taps = rng.choice([1, 2, 3, 8, 20]), map(fixed, attributes["kernel_shape"])
    name = rng.choice(["Conv"] * 5 + ["ConvTranspose"])
    first = (maps * group, channels // group) if name == "Conv" else (channels, maps)
    weights = g.fresh([*map(fixed, first), *taps], x.dtype, is_fed=rng.random() < 0.15, low=-1, high=1)
    bias = [g.fresh([fixed(maps * group)], x.dtype)] * rng.randint(0, 1)
    attributes["dilations"] = rng.choices([1, 1, 1, 2], k=x.rank - 2)
    rounds = x.dtype.itemsize < 4 or attributes["kernel_shape"] == [3, 3]  # Winograd's method has fractions.
    y = g.anchor(name, x, weights, *bias, group=group, rounds=rounds, **attributes)
    if rng.random() < 0.3:
        statistics = [g.fresh(y.shape[1:2], x.dtype, low=low) for low in (-3, -3, -3, 1)]
        g.add("BatchNormalization", y, *statistics, rounds=True)


@move(1, is_anchor=True)
def byte_gemm(g, rng):
    """The sums are too small for ONNX Runtime's to saturate on any processor."""
    x = g.pick(lambda x: x.rank > 1 and x.dtype == np.uint8 and x.peak < 30)
    if x.rank > 2 and is_fixed(x.shape[1]) and rng.random() < 0.5:
        attributes = window(g, x)
        if not fits(x, attributes):
            raise Rejected
        shape = [fixed(rng.choice([3, 20])), x.shape[1], *map(fixed, attributes["kernel_shape"])]
        g.anchor("ConvInteger", x, g.fresh(shape, np.uint8), **attributes)
    else:
        g.anchor("MatMulInteger", x, g.fresh([x.shape[-1], g.size(0.1)], np.int8))


@move(1, is_anchor=True)
def block_gemm(g, rng):
    """With 4-bit weights, and with the activations rounded to bytes or not."""
    x = g.pick(lambda x: x.rank > 1 and x.dtype == np.float32 and is_fixed(x.shape[-1]) and x.shape[-1][0])
    depth, columns, level = x.shape[-1][0], rng.choice([3, 20]), rng.choice([0, 4])
    blocks = [fixed(columns), fixed(-(-depth // 16))]
    codes, scales = (
        g.fresh([*blocks, fixed(8)], np.uint8, high=255),
        g.fresh(blocks, np.float32, low=-1, high=1),
    )
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 16, "accuracy_level": level}
    y = g.add("MatMulNBits", g.operand(x), codes, scales, domain="com.microsoft", rounds=True, **sizes)
    y.precision = max(y.precision, 5e-2 if level else 0)


@move(2, is_anchor=True)
def residual_block(g, rng):
    """With enough channels for Winograd's method."""
    x, channels = image(g), fixed(rng.choice([40, 64]))
    unit, taps = [fixed(1)] * (x.rank - 2), [fixed(3)] * (x.rank - 2)
    wide = g.anchor("Conv", x, g.fresh([channels, x.shape[1], *unit], x.dtype, low=-1, high=1), rounds=True)
    weights = g.fresh([channels, channels, *taps], x.dtype, low=-1, high=1)
    y = g.anchor("Conv", wide, weights, pads=rng.choices([1, 1, 1, 0], k=2 * len(taps)), rounds=True)
    if y.shape == wide.shape:
        g.add("Add", y, g.operand(wide))


@move(2, is_anchor=True)
def pool(g, rng):
    x, name = image(g), rng.choice(["MaxPool", "AveragePool"])
    attributes = window(g, x)
    if not fits(x, attributes):
        raise Rejected
    g.anchor(name, x, rounds=name == "AveragePool", **attributes)


# ---------------------------------------------------------------- along axes


@move(6, is_anchor=True)
def reduction(g, rng):
    x = g.pick(lambda x: x.rank > 0 and wide_enough(x))
    name = rng.choice(["Sum", "Sum", "Max", "Min", "SumSquare"] + ["Mean", "L2"] * x.is_float)
    axes = rng.sample(range(x.rank), rng.choice([1, 1, rng.randint(1, x.rank)]))
    if name != "Sum" and any(0 in x.shape[axis] for axis in axes):
        raise Rejected
    keeps, axes = rng.random() < 0.6, g.argument(axes, fed=0.05)
    y = g.add(f"Reduce{name}", g.operand(x), axes, keepdims=keeps, rounds=name in ("Mean", "L2"))
    if keeps and rng.random() < 0.5:
        g.add(rng.choice(["Sub", "Mul"]), x, y)


@move(2, is_anchor=True)
def normalisation(g, rng):
    x, axis = with_axis(g, lambda x: x.is_float)
    if rng.random() < 0.5:
        g.anchor(rng.choice(["Softmax", "LogSoftmax"]), x, axis=axis, rounds=True)
    else:
        g.anchor(
            "LayerNormalization", x, g.fresh(x.shape[axis:], x.dtype), axis=axis, epsilon=0.5, rounds=True
        )


@move(2, is_anchor=True)
def ordering(g, rng):
    x, axis = with_axis(g, lambda x: exact(x) and wide_enough(x) and 0 not in sum(x.shape, ()))
    flag, other = rng.randint(0, 1), rng.randint(0, 1)
    match rng.randrange(3):
        case 0:
            g.anchor("ArgMax", x, axis=axis, keepdims=flag, select_last_index=other)
        case 1:
            g.add(
                "CumSum",
                g.operand(x),
                g.argument(axis),
                exclusive=flag,
                reverse=other,
                rounds=x.dtype.itemsize < 4,
            )
        case 2:
            k = g.argument([rng.randint(1, min(x.shape[axis]))], fed=0.2)
            g.add("TopK", g.operand(x), k, axis=axis, largest=flag, outputs=2)


# ---------------------------------------------------------------- views


@move(6)
def transpose(g, rng):
    x = g.pick(lambda x: x.rank > 1)
    g.add("Transpose", x, perm=rng.sample(range(x.rank), x.rank))


@move(6)
def reshape(g, rng):
    """Regroup a run of axes, with the shape computed as exporters compute it."""
    x, start = with_axis(g)
    start %= x.rank
    stop = rng.randint(start + 1, min(start + 3, x.rank))
    middle = [-1, *rng.choices([1, 2, 2, 3, 4, 8], k=rng.choice([0, 1, 1, 2]))]
    rng.shuffle(middle)
    if any(0 in size for size in x.shape[:start] + x.shape[stop:]):  # The -1 would be ambiguous.
        raise Rejected
    if all(map(is_fixed, x.shape[stop:])):
        shape = g.argument([0] * start + middle + [size[0] for size in x.shape[stop:]], fed=0.1)
    else:
        outer, inner = g.add("Shape", x, end=start), g.add("Shape", x, start=stop)
        shape = g.add("Concat", outer, g.argument(middle), inner, axis=0)
        del g.results[-3:]
    g.add("Reshape", x, shape)


@move(2)
def unit_axes(g, rng):
    x = g.pick()
    g.add(rng.choice(["Squeeze", "Unsqueeze"]), x, g.argument([rng.randint(-1, x.rank)]))


@move(6)
def cut(g, rng):
    x, axis = with_axis(g)
    if rng.random() < 0.25:
        g.add("Split", x, axis=axis, num_outputs=(parts := rng.randint(2, 3)), outputs=parts)
        return
    step = rng.choice([1, 1, 1, 2, 3, -1, -2])
    ends = [0, 0, 1, 2, -1, -3], [END, END, -1, 4, 16]
    start, end = map(rng.choice, ends if step > 0 else ([-1, -2, 5], [-END, -END, 0]))
    g.add("Slice", x, *(g.argument([n], fed=0.04) for n in (start, end, axis, step)))


@move(3)
def repeat(g, rng):
    x = g.pick()
    if rng.random() < 0.4:
        g.add("Tile", x, g.argument(rng.choices([1, 1, 2, 3], k=x.rank), fed=0.1))
    elif rng.random() < 0.5:
        g.add("Expand", x, g.add("Shape", g.pick()))
        del g.results[-2]
    else:
        shape = [rng.choice([1, 3, 16]) if size == fixed(1) else 1 for size in [fixed(1), *x.shape]]
        g.add("Expand", x, g.argument(shape[rng.randint(0, 1) :], fed=0.1))


@move(4, is_anchor=True)
def concat(g, rng):
    x, axis = with_axis(g)
    others = [
        like(g, x, changed(x.shape, axis, rng.choice([x.shape[axis], g.size()])))
        for _ in range(rng.randint(1, 2))
    ]
    g.anchor("Concat", *rng.sample([x, *others], len(others) + 1), axis=axis)


@move(4)
def pad(g, rng):
    x, mode = g.pick(lambda x: x.rank > 0), rng.choice(["constant"] * 4 + ["reflect", "edge", "wrap"])
    amounts = [0, 0, 0, 1, 2] + [-1] * (mode == "constant")
    pads = [
        min(rng.choice(amounts), 2 if mode == "constant" else max(min(size) - 1, 0)) for size in x.shape * 2
    ]
    fill = [like(g, x, [])] * (mode == "constant" and rng.random() < 0.5)
    g.add("Pad", x, g.argument(pads, fed=0.1), *fill, mode=mode)


# ---------------------------------------------------------------- indexing


def positions(g, size, shape):
    if 0 in size:
        raise Rejected
    return g.fresh(shape, np.int64, g.rng.random() < 0.4, -min(size), min(size) - 1)


@move(4, is_anchor=True)
def gather(g, rng):
    x, axis = with_axis(g)
    if rng.random() < 0.7:
        g.anchor(
            "Gather", x, positions(g, x.shape[axis], [g.size() for _ in range(rng.randint(0, 2))]), axis=axis
        )
    else:
        g.anchor(
            "GatherElements", x, positions(g, x.shape[axis], changed(x.shape, axis, g.size())), axis=axis
        )


@move(2, is_anchor=True)
def scatter(g, rng):
    x, axis = with_axis(g, lambda x: number(x) and x.dtype.itemsize != 2)
    reduction = rng.choice(["add", "max"])
    if rng.random() < 0.5:
        indices = positions(g, x.shape[axis], changed(x.shape, axis, g.size()))
        g.anchor("ScatterElements", x, indices, like(g, x, indices.shape), axis=axis, reduction=reduction)
    else:
        indices = positions(g, x.shape[0], [g.size(), fixed(1)])
        g.anchor("ScatterND", x, indices, like(g, x, [indices.shape[0], *x.shape[1:]]), reduction=reduction)


@move(2)
def select(g, rng):
    x, axis = with_axis(g, exact)
    match rng.randrange(3):
        case 0:
            g.add("Compress", x, g.fresh([x.shape[axis]], np.bool_, is_fed=True), axis=axis)
        case 1:
            g.add("GatherND", x, g.add("Transpose", g.add("NonZero", x)))
        case 2:
            g.add("Trilu", x, g.argument(rng.randint(-2, 2), fed=0.3), upper=rng.randint(0, 1))


# ---------------------------------------------------------------- control flow


def body(name, op_type, inputs, parameters=(), others=(), **attributes):
    """A sub-graph of one node, whose result comes after the `others`."""
    outputs = map(helper.make_empty_tensor_value_info, [*others, name])
    return helper.make_graph(
        [helper.make_node(op_type, inputs, [name], **attributes)], name, parameters, outputs
    )


@move(1, is_anchor=True)
def branch(g, rng):
    x, axis = with_axis(g, number)
    x, y = g.operand(x), g.operand(like(g, x, x.shape))
    name = f"inner{len(g.nodes)}"
    longer = body(name, "Concat", [x.name, y.name], axis=axis)
    bodies = body(name, "Add", [x.name, y.name]), rng.choice([longer, body(name, "Abs", [x.name])])
    g.add(
        "If",
        g.fresh([], np.bool_, is_fed=True),
        then_branch=bodies[0],
        else_branch=bodies[1],
        captures=(x, y),
    )


@move(1, is_anchor=True)
def loop(g, rng):
    x, axis = with_axis(g, number)
    x, y = g.operand(x), g.operand(like(g, x, x.shape))
    name = f"inner{len(g.nodes)}"
    types = {"trip": np.int64, "going": np.bool_, "carried": x.dtype}
    parameters = [
        helper.make_tensor_value_info(
            key, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [None] * x.rank * (key == "carried")
        )
        for key, dtype in types.items()
    ]
    op_type, attributes = rng.choice([("Sub", {}), ("Concat", {"axis": axis})])
    step = body(name, op_type, [y.name, "carried"], parameters, ["going"], **attributes)
    g.add("Loop", g.fresh([], np.int64, is_fed=True, low=0), None, x, body=step, captures=(y,))
