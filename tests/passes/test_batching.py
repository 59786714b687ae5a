import numpy as np
import pytest
from support import normal, parse
from support.native import Checked, made_up_feeds
from support.plans import kinds, planned
from support.rewrites import Rewritten

from graphkiln import InputError
from graphkiln.ops import Map, MatMul

CONSTANTS = {
    "w": normal(4, 4),
    "v": normal(4, 4, seed=1),
    "stack": normal(4, 4, 4),
    "bias": normal(4),
    "by_row": normal(4, 1),
    "one": [1],
    "two": [2],
    "three": [3],
    "four": [4],
}


def batched(nodes, inputs="float[b, 4, 4] x", outputs="y"):
    return Rewritten(parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", **CONSTANTS))


def gemms(found):
    return [str(list(value.shape)) for value in found.values(MatMul)]


@pytest.mark.parametrize(
    ("inputs", "nodes", "product"),
    [
        ("float[4, 4, 4] x", "y = MatMul(x, w)", "[16, 4]"),
        ("float[a, b, m, 4] x", "y = MatMul(x, w)", "[a*b*m, 4]"),
        ("float[b, 4, 4] x, float[1, 4, 4] fed", "y = MatMul(x, fed)", "[4*b, 4]"),
        ("float[b, 4, 4] x", "t = Transpose<perm = [1, 0, 2]>(x) y = MatMul(t, w)", "[4*b, 4]"),
        ("float[4, 4, 4, 4] x, float[4, 1, 4, 4] fed", "y = MatMul(x, fed)", "[4, 16, 4]"),
    ],
)
def test_the_batch_is_folded_into_the_rows(inputs, nodes, product):
    assert gemms(batched(nodes, inputs)) == [product]


@pytest.mark.parametrize("batch", ["4", "b"])
@pytest.mark.parametrize("fed", ["", ", float[4, 4] w"], ids=["constant", "fed"])
@pytest.mark.parametrize(
    ("right", "columns"),
    [("r = Expand(w, s)", 4), ("ws = Expand(w, s) vs = Expand(v, s) r = Concat<axis = 2>(ws, vs)", 8)],
    ids=["broadcast", "concatenated"],
)
def test_explicit_broadcasts_are_seen_through(batch, fed, right, columns):
    nodes = f"s = Shape(x) {right} y = MatMul(x, r)"
    constants = {name: CONSTANTS[name] for name in (["v"] if fed else ["v", "w"])}
    found = Rewritten(parse(f"(float[{batch}, 4, 4] x{fed}) => (y) {{ {nodes} }}", **constants))
    assert [(value.rank, value.shape[1]) for value in found.values(MatMul)] == [(2, columns)]


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[4, 4, 4] x", "y = MatMul(x, stack)"),
        ("float[4, 4, 4] x", "y = MatMul(w, x)"),
        ("float[4, 4, 4, 4] x", "y = MatMul(x, stack)"),
        (
            "float[4, 4, 4] x",
            "s = Shape(x) ws = Expand(w, s) r = Concat<axis = 2>(ws, stack) y = MatMul(x, r)",
        ),
        (
            "float[8, 4, 4] x",
            "s = Shape(stack) a = Expand(w, s) b = Expand(v, s) r = Concat<axis = 0>(a, b) y = MatMul(x, r)",
        ),
    ],
    ids=["stacked", "shared on the left", "varies by the inner batch", "one part varies", "joined by batch"],
)
def test_a_right_side_that_varies_is_declined(inputs, nodes):
    assert "fold_batch" not in batched(nodes, inputs).fired


@pytest.mark.parametrize("operands", ["p, bias", "bias, p"])
def test_a_bias_on_either_side_is_added_to_the_folded_product(operands):
    (total,) = batched(f"p = MatMul(x, w) y = Add({operands})").values(Map)
    assert total.args[0].op == MatMul()


@pytest.mark.parametrize(("addend", "outputs"), [("by_row", "y"), ("x", "y"), ("bias", "y, p")])
def test_what_is_no_bias_or_has_a_shared_product_stays(addend, outputs):
    assert (
        "bias_before_reshape" not in batched(f"p = MatMul(x, w) y = Add(p, {addend})", outputs=outputs).fired
    )


@pytest.mark.parametrize("between", ["q = Identity(p)", "s = Add(p, x) q = Tanh(s)"])
def test_only_the_rows_that_are_wanted_are_computed(between):
    assert gemms(batched(f"p = MatMul(x, w) {between} y = Slice(q, three, four, one)")) == ["[b, 4]"]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ("y = Slice(p, three, four, two)", "y"),
        ("y = Slice(p, three, four, one)", "y, p"),
        ("q = Softmax<axis = 1>(p) y = Slice(q, three, four, one)", "y"),
    ],
    ids=["columns", "shared", "mixed rows"],
)
def test_other_slices_stay_after_the_product(nodes, outputs):
    assert gemms(batched(f"p = MatMul(x, w) {nodes}", outputs=outputs)) == ["[4*b, 4]"]


@pytest.mark.parametrize("product", ["MatMul(x, tiled)", "MatMul(x, turned)"])
def test_a_constant_that_is_tiled_for_each_sample_is_packed_once(product):
    graph = f"""(float[n, 3, 5, 4] heads) => (y) {{
        x = Reshape(heads, merged)  count = Shape<end = 1>(heads)  repeats = Concat<axis = 0>(count, ones)
        tiled = Tile(table, repeats)  turned = Transpose<perm = [0, 2, 1]>(tiled)  y = {product} }}"""
    model = parse(graph, table=normal(3, 4, 4), ones=np.array([1, 1]), merged=np.array([-1, 5, 4]))
    assert kinds(planned(model)) == ["matmul"]
    Checked(model).sweep(n=[1, 2])


STACK = normal(5, 24, 48)
BY_ROW = {
    "row": ("float[n, 1, 24] x", "g = Gather(w, i) y = MatMul(x, g)"),
    "column": ("float[n, 48, 1] x", "g = Gather(w, i) y = MatMul(g, x)"),
    "halves": ("float[n, 1, 24] x", "g = Gather(h, i) f = Cast<to = 1>(g) y = MatMul(x, f)"),
}


def gathering(inputs, nodes, outputs="y"):
    weights = {"w": STACK, "h": STACK.astype(np.float16), "small": STACK[..., :4]}
    return parse(f"({inputs}, int64[n] i) => ({outputs}) {{ {nodes} }}", **weights)


@pytest.mark.parametrize("case", BY_ROW)
def test_rows_that_gather_their_matrices_are_grouped(case):
    model = gathering(*BY_ROW[case])
    assert "group_batch" in Rewritten(model, given={"i": np.array([4, -1, 0, 4])}, atol=1e-5).fired
    checked = Checked(model, atol=1e-5)
    for rows in 0, 1, 37:
        checked.at({"i": np.random.default_rng(0).integers(-5, 5, rows)}, n=rows)
    with pytest.raises(InputError, match="index 5 is out of range"):
        checked.native.run(made_up_feeds(checked.native, n=2) | {"i": np.array([0, 5])})


@pytest.mark.parametrize(
    "case",
    [
        ("float[n, 2, 24] x", "g = Gather(w, i) y = MatMul(x, g)"),
        ("float[n, 1, 24] x", "g = Gather(small, i) y = MatMul(x, g)"),
        ("float[n, 1, 24] x, float[5, 24, 48] fed", "g = Gather(fed, i) y = MatMul(x, g)"),
        (*BY_ROW["row"], "y, g"),
    ],
    ids=["two rows", "small matrices", "fed matrices", "shared"],
)
def test_other_gathered_matrices_are_not_grouped(case):
    assert "group_batch" not in Rewritten(gathering(*case), given={"i": np.arange(4)}, atol=1e-5).fired
