"""What the converted pipelines do not reach."""

import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, parse, run, run_node

import graphkiln as gk

X = normal(9, 3)
NAN = float("nan")
WORDS = np.array([["b", "?"], ["a", "b"]], object)
WEIGHTS = normal(6).tolist()
LINEAR = {"coefficients": WEIGHTS, "kernel_params": [0.0, 0.0, 0.0], "rho": [0.5]}
IDENTITY = {"coefficients": np.eye(3).ravel().tolist(), "targets": 3}
DUEL = LINEAR | {"coefficients": [1.0, -2.0], "support_vectors": WEIGHTS, "vectors_per_class": [1, 1]}


def ml(target, op_type, *inputs, **attributes):
    return run_node(target, op_type, *inputs, domain="ai.onnx.ml", **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", [X[0], np.array([[2], [0]])], {}),
        ("ArrayFeatureExtractor", [WORDS, Const(1)], {}),
        ("Binarizer", [X], {"threshold": 0.3}),
        ("CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [7, 8], "default_int64": 0}),
        ("CategoryMapper", [np.array([8, 9])], {"cats_strings": ["a", "b"], "cats_int64s": [7, 8]}),
        ("FeatureVectorizer", [X, X], {"inputdimensions": [2, 4]}),
        (
            "Imputer",
            [np.int64([[1, -1], [-1, 2]])],
            {"imputed_value_int64s": [8, 9], "replaced_value_int64": -1},
        ),
        ("LinearRegressor", [X * (X > -0.5)], IDENTITY | {"post_transform": "SOFTMAX_ZERO"}),
        ("LinearRegressor", [np.float32([0.01, 0.3, 0.9])], IDENTITY | {"post_transform": "PROBIT"}),
        ("Normalizer", [np.float32([[-4, 1], [-4, -2], [0, 0]])], {"norm": "MAX"}),
        ("Normalizer", [np.int32([3, -1])], {"norm": "L1"}),
        ("OneHotEncoder", [np.float32([[1.7, 4], [9, 2]])], {"cats_int64s": [4, 1, 2]}),
        ("Scaler", [np.int64([[1, 2], [3, 4]])], {"offset": [0.5], "scale": [2.0]}),
        ("SVMRegressor", [X], LINEAR | {"coefficients": WEIGHTS[:3]}),
        ("SVMClassifier", [X[:, :2]], LINEAR | {"classlabels_strings": ["a", "b", "c"], "rho": [0.5] * 3}),
        ("SVMClassifier", [X], DUEL | {"classlabels_ints": [4, 2], "prob_a": [-1.5], "prob_b": [0.1]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_against_onnxruntime(target, op_type, inputs, attributes):
    outputs = 2 if op_type.endswith("Classifier") else 1
    model, feeds = node_model(
        op_type, *inputs, domain="ai.onnx.ml", symbolic=True, outputs=outputs, **attributes
    )
    for actual, expected in zip(run(model, feeds, target), onnxruntime_outputs(model, feeds), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("count", [1, 2, 37])
def test_numeric_keys_are_searched_natively_and_the_last_of_equal_ones_counts(target, count):
    keys = np.random.default_rng(count).integers(-20, 20, count).tolist()
    x = np.arange(-21, 22)
    model, feeds = node_model(
        "LabelEncoder", x, domain="ai.onnx.ml", keys_int64s=keys, values_int64s=range(count)
    )
    compiled, table = gk.compile(model, target=target), dict(zip(keys, range(count)))
    assert compiled.run(feeds)["y0"].tolist() == [table.get(key, -1) for key in x]
    assert target == "ref" or compiled.stats.host_steps == 0


def test_nan_is_a_key_like_any_other(target):
    found = ml(target, "LabelEncoder", np.float32([NAN, 2, 9]), keys_floats=[NAN, 2.0], values_int64s=[5, 6])
    assert found.tolist() == [5, 6, -1]


def test_the_first_label_encoder_counts_positions(target):
    model, feeds = node_model("LabelEncoder", WORDS, domain="ai.onnx.ml", classes_strings=["a", "b"])
    model.opset_import[-1].version = 1
    assert run(model, feeds, target)[0].tolist() == [[1, -1], [0, 1]]


def test_one_row_of_coefficients_serves_two_classes(target):
    attributes = {"coefficients": [2.0], "intercepts": [-1.0], "classlabels_ints": [5, 9], "outputs": 2}
    labels, scores = ml(target, "LinearClassifier", np.float64([[0], [2]]), **attributes)
    assert labels.tolist() == [5, 9]
    assert_close(scores, np.float32([[1, -1], [-3, 3]]))


def test_an_unknown_category_can_be_an_error(target):
    attributes = {"cats_int64s": [1, 2], "zeros": 0}
    assert ml(target, "OneHotEncoder", np.int32([2]), **attributes).tolist() == [[0, 1]]
    with pytest.raises(gk.InputError, match="not one of the categories"):
        ml(target, "OneHotEncoder", np.int32([2, 3]), **attributes)


@pytest.mark.parametrize(
    ("values", "attributes", "feed", "expected"),
    [
        ("float", '<cast_to = "TO_INT64">', {7: 1.5, 2: -3.0}, [-3, 1]),
        ("float", "", {}, []),
        ("string", '<map_form = "SPARSE", max_map = 4>', {2: "0.5", 0: "1", 9: "2"}, [1, 0, 0.5, 0]),
    ],
)
def test_cast_map(target, values, attributes, feed, expected):
    model = parse(f"(map(int64, {values}) x) => (y) {{ y = ai.onnx.ml.CastMap{attributes}(x) }}")
    assert run(model, {"x": feed}, target)[0].tolist() == [expected]


def test_a_map_with_keys_of_the_wrong_type(target):
    model = parse("(map(int64, float) x) => (y) { y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [1]>(x) }")
    with pytest.raises(gk.InputError, match="key"):
        run(model, {"x": {"one": 1.0}}, target)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("LinearRegressor", {"coefficients": [1.0, 2.0]}, r"2 features, but the input is float32\[9, 3\]"),
        ("LinearRegressor", {"coefficients": WEIGHTS, "targets": 4}, "do not make 4 rows"),
        ("LinearClassifier", {"coefficients": WEIGHTS}, "exactly one attribute must give the class labels"),
        ("Scaler", {"scale": [1.0, 2.0]}, "2 features"),
        ("Imputer", {"imputed_value_int64s": [1]}, "do not suit the input"),
        ("LabelEncoder", {"keys_int64s": [1], "values_int64s": [1]}, "the keys are int64"),
        ("SVMClassifier", DUEL | {"classlabels_ints": [1, 2, 3]}, "'vectors_per_class' has 2 values"),
        ("ZipMap", {"classlabels_int64s": [1, 2]}, "2 features"),
    ],
)
def test_attributes_that_do_not_fit(op_type, attributes, message):
    with pytest.raises(gk.ModelError, match=message):
        ml("ref", op_type, X, **attributes)
