import numpy as np
import pyarrow as pa
import pytest
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln.batch import Predictor

X = normal(7, 2, 3)
NEGATE = "(float[N, 2, 3] x) => (y) { y = Neg(x) }"
TABLE = normal(10, 4)
EMBED = "(int64[N, S] ids) => (y) { [lookup] y = Gather(table, ids) }"
SENTENCES = [[1, 2], [3], [], [4, 5], [6], [7, 8]]


@pytest.fixture(params=["arrow", "numpy"])
def predict(request):
    """Takes and gives columns as lists, and passes them in either form. It notes the shapes of each call."""

    def call(graph, columns, constants={}, **options):  # noqa: B006
        predictor, table = Predictor(parse(graph, **constants), **options), pa.table(columns)
        run = predictor.model.run
        predictor.model.run = lambda feeds, *more: (
            call.shapes.append(next(iter(feeds.values())).shape) or run(feeds, *more)
        )
        if request.param == "arrow":
            return predictor(table).to_pydict()
        result = predictor({name: table[name].to_numpy() for name in table.column_names})
        return {
            name: [getattr(cell, "tolist", lambda c=cell: c)() for cell in x] for name, x in result.items()
        }

    call.shapes = []
    return call


FORMS = {
    "lists": pa.array(X.tolist()),
    "large lists": pa.array(X.tolist(), pa.large_list(pa.large_list(pa.float32()))),
    "fixed-size lists": pa.array(X.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2)),
    "flat": pa.array(X.reshape(7, 6).tolist()),
    "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(X),
    "permuted tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(X.swapaxes(1, 2).copy().swapaxes(1, 2)),
    "data and shape": pa.array([{"data": x.ravel(), "shape": x.shape} for x in X]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_store_a_tensor(form):
    table = pa.table({"x": pa.chunked_array([FORMS[form][1:3], FORMS[form][3:]])})
    result = Predictor(parse(NEGATE), batch_size=4)(table)
    assert result["x"] == table["x"] and result["y"].type == pa.list_(pa.list_(pa.float32()))
    assert result["y"].to_pylist() == (-X[1:]).tolist()


def test_a_cell_with_the_rank_of_the_input_is_a_call_of_its_own(predict):
    assert predict(NEGATE, {"x": [X[:1].tolist(), X[1:].tolist()]})["y"] == [
        (-X[:1]).tolist(),
        (-X[1:]).tolist(),
    ]


def test_stacked_arrays_stay_stacked():
    assert_close(Predictor(parse(NEGATE), batch_size=4)({"x": X})["y"], -X)


def test_rows_of_one_length_share_a_call_and_keep_their_places(predict):
    result = predict(EMBED, {"key": list("abcdef"), "ids": SENTENCES}, {"table": TABLE}, batch_size=2)
    assert result == {"key": list("abcdef"), "ids": SENTENCES, "y": [TABLE[s].tolist() for s in SENTENCES]}
    assert predict.shapes == [(2, 2), (1, 2), (2, 1), (1, 0)]


def test_columns_of_any_number_type_are_laid_end_to_end(predict):
    columns = {"a": [1, 2], "b": [True, False], "c": [[0.5, 1.5], [2.5, 3.5]]}
    result = predict("(float[N, 4] x) => (y) { y = Neg(x) }", columns, feed={"x": ["c", "a", "b"]})
    assert result["y"] == [[-0.5, -1.5, -1, -1], [-2.5, -3.5, -2, -0.0]]


def test_text_and_whole_floats(predict):
    graph = "(string[N] s, int32[N] n) => (t, m) { t = StringConcat(s, s) m = Neg(n) }"
    result = predict(graph, {"s": pa.array(["a", "ü", "a"]).dictionary_encode(), "n": [1.0, 2.0, 3.0]})
    assert (result["t"], result["m"]) == (["aa", "üü", "aa"], [-1, -2, -3])


@pytest.mark.parametrize(("fixed", "calls"), [(1, 3), (2, 2)])
def test_a_batch_that_the_model_fixes(predict, fixed, calls):
    assert predict(f"(float[{fixed}] x) => (y) {{ y = Neg(x) }}", {"x": [1, 2, 3]})["y"] == [-1, -2, -3]
    assert predict.shapes == [(fixed,)] * calls


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ("(float[N, S] x) => (y) { y = Transpose(x) }", [[[1], [0]], [[3], [4]]]),
        ("(float[N, S] x) => (y) { y = ReduceSum<keepdims = 0>(x) }", [1, 7]),
        ("(float[N, S] x) => (y) { n = NonZero(x) y = Transpose(n) }", [[[0, 0]], [[0, 0], [0, 1]]]),
        ("(float[N, S] x, float k) => (y) { y = Mul(x, k) }", [[2, 0], [30, 40]]),
    ],
    ids=["the rows are another axis", "no axis", "a size from data", "an input without rows"],
)
def test_rows_that_could_not_be_told_apart_run_singly(predict, graph, expected):
    assert predict(graph, {"x": [[1, 0], [3, 4]], "k": [2, 10]})["y"] == expected
    assert predict.shapes == [(1, 2), (1, 2)]


def test_a_classifier_gives_a_map_for_each_row():
    graph = '(float[N, 2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x) }'
    predictor, expected = Predictor(parse(graph)), [{"no": 1, "yes": 0}, {"no": 0, "yes": 1}]
    assert predictor({"x": np.eye(2)})["y"].tolist() == expected
    assert list(map(dict, predictor(pa.table({"x": np.eye(2).tolist()}))["y"].to_pylist())) == expected


def test_outputs_can_be_chosen_and_renamed(predict):
    graph = "(float[N] x) => (y, z) { y = Neg(x) z = Cast<to = 16>(x) }"
    assert predict(graph, {"x": [2], "z": [0]}, fetch={"z": "half"}) == {"x": [2], "z": [0], "half": [2]}


def test_no_rows(predict):
    assert predict(NEGATE, {"x": FORMS["lists"][:0]}) == {"x": [], "y": []}


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [([6, 10], "Gather 'lookup': "), (None, "the column 'ids' holds a null"), ([1.5, 2], "must hold int64")],
)
def test_a_bad_row_is_named(predict, cell, complaint):
    ids = [*SENTENCES[:3], cell, *SENTENCES[4:]]
    with pytest.raises(gk.InputError, match=rf"^row 3 of this batch \(key=d\): .*{complaint}"):
        predict(EMBED, {"key": list("abcdef"), "ids": ids}, {"table": TABLE})


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        ([[1, 2, 3], [4]], "lists of different lengths"),
        ([[1, 2], [3, 4]], "size 2 on axis 2"),
        (None, "a null"),
    ],
)
def test_a_cell_of_the_wrong_shape(predict, cell, complaint):
    with pytest.raises(gk.InputError, match=f"^row 1 of this batch: .*{complaint}"):
        predict(NEGATE, {"x": [X[0].tolist(), cell]})


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (
            {"w": [1]},
            {},
            r"no columns are named 'x', for the input x: float32\[N, 2, 3\]. Say which of \['w'\]",
        ),
        ({"x": [1], "y": [1]}, {}, "the output 'y' would make a second column 'y'"),
        ({"x": [[1, 2]]}, {}, r"row 0 .* a cell of the shape \[2\] does not fit"),
        ({"x": [1]}, {"feed": {"z": "x"}}, "the model has no input 'z'"),
        ({"x": [1]}, {"fetch": ["z"]}, "the model has no output 'z'"),
        ({"x": [1]}, {"batch_size": 0}, "batch_size must be a positive whole number"),
    ],
)
def test_columns_that_do_not_suit_the_model(predict, columns, options, message):
    with pytest.raises(gk.InputError, match=message):
        predict(NEGATE, columns, **options)
