"""Models that scikit-learn trains and skl2onnx converts, against ONNX Runtime."""

import functools

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import ensemble, gaussian_process, linear_model, naive_bayes, neighbors, preprocessing, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from support import assert_close, normal, onnxruntime_outputs, run

import graphkiln as gk

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X, UNSEEN = normal(120, 5), normal(67, 5)
REAL = X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * normal(120)
TWO, FOUR = np.where(REAL > 0, 7, 3), np.digitize(REAL, [-1, 0, 1])
FEW = {"n_estimators": 6, "random_state": 0}

MODELS = {
    "forest": (ensemble.RandomForestClassifier(**FEW), FOUR),
    "forest of two classes": (ensemble.ExtraTreesClassifier(n_estimators=5, random_state=0), TWO),
    "tree of two targets": (tree.DecisionTreeRegressor(random_state=0), np.stack([REAL, -2 * REAL], 1)),
    "boosting": (ensemble.GradientBoostingClassifier(**FEW), FOUR),
    "boosting of two classes": (ensemble.GradientBoostingClassifier(**FEW), TWO),
    "boosted regression": (ensemble.GradientBoostingRegressor(**FEW), REAL),
    "logistic": (
        make_pipeline(preprocessing.StandardScaler(), PCA(3), linear_model.LogisticRegression()),
        FOUR,
    ),
    "logistic of two classes": (
        make_pipeline(preprocessing.Normalizer(), linear_model.LogisticRegression()),
        TWO,
    ),
    "ridge": (make_pipeline(preprocessing.Binarizer(), linear_model.Ridge()), REAL),
    "svc with probabilities": (svm.SVC(probability=True, random_state=0), FOUR),
    "svc of two classes": (svm.SVC(kernel="poly", coef0=1), TWO),
    "svc with votes": (svm.SVC(kernel="sigmoid"), FOUR),
    "svr": (svm.SVR(kernel="linear"), REAL),
    "one-class svm": (svm.OneClassSVM(), None),
    "bayes": (naive_bayes.GaussianNB(), FOUR),
    "neighbours": (neighbors.KNeighborsRegressor(3), REAL),
    "gaussian process": (gaussian_process.GaussianProcessRegressor(alpha=0.1, optimizer=None), REAL),
}


@functools.cache
def converted(name):
    estimator, y = MODELS[name]
    is_classifier = y is not None and y.dtype.kind == "i"
    return to_onnx(estimator.fit(X, y), X[:1], options={"zipmap": False} if is_classifier else None)


def check(model, proto, feeds):
    for actual, expected in zip(model.run(feeds).values(), onnxruntime_outputs(proto, feeds), strict=True):
        if isinstance(expected, list):
            assert actual == [pytest.approx(row, abs=1e-5) for row in expected]
            assert {type(value) for row in actual for value in row.values()} == {float}
        else:
            assert_close(actual, expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_numeric_model_is_native_for_any_batch(name, target):
    model = gk.compile(converted(name), target=target)
    for rows in (UNSEEN, X[:2]):
        check(model, converted(name), {"X": rows})
    assert model.stats.compilations == 1
    assert target == "ref" or model.stats.host_steps == 0


@pytest.mark.parametrize(
    ("forest", "trees", "y"),
    [
        (ensemble.RandomForestClassifier, 100, FOUR),
        (ensemble.RandomForestClassifier, 60, TWO),
        (ensemble.ExtraTreesClassifier, 100, TWO),
    ],
)
def test_the_first_class_wins_a_tied_vote_as_in_scikit_learn(target, forest, trees, y):
    estimator, rows = forest(trees, random_state=0).fit(X, y), normal(3000, 5)
    shares = np.sort(estimator.predict_proba(rows))
    tied = rows[shares[:, -1] == shares[:, -2]]
    assert len(tied) > 10
    model = gk.compile(to_onnx(estimator, X[:1], options={"zipmap": False}), target=target)
    expected = estimator.predict(tied)
    labels, probabilities = model.run({"X": tied}).values()
    assert_close(labels, expected)
    np.testing.assert_array_equal(*np.sort(probabilities)[:, -2:].T)
    assert [model.run({"X": row[None]})["label"].item() for row in tied[:10]] == expected[:10].tolist()


def test_a_gaussian_process_in_doubles_agrees_with_scikit_learn(target):
    """Its sum cancels so heavily that in float32 each engine gives other digits."""
    x, unseen = X.astype(np.float64), UNSEEN.astype(np.float64)
    kernel = 1e4 * gaussian_process.kernels.RBF(10)
    estimator = gaussian_process.GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None).fit(x, REAL)
    for options in None, {"optim": "cdist"}:
        (actual,) = run(to_onnx(estimator, x[:1], options=options), {"X": unseen}, target)
        assert_close(actual, estimator.predict(unseen)[:, None], atol=1e-8)


def test_a_table_with_gaps_and_words_gives_named_classes_and_a_map_for_each_row(target):
    numbers = np.where(normal(120, 5, seed=1) > 1, np.nan, X)
    words = np.array(["red", "green", "blue"], object)[(FOUR[:, None] + (X[:, 3:] > 0)) % 3]
    columns = make_column_transformer(
        (SimpleImputer(), [0, 1, 2, 3, 4]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [5]),
        (preprocessing.OrdinalEncoder(), [6]),
    )
    pipeline = make_pipeline(columns, ensemble.RandomForestClassifier(**FEW))
    pipeline.fit(np.hstack([numbers, words]), np.array(["a", "b", "c", "d"])[FOUR])
    types = [("numbers", FloatTensorType([None, 5])), ("words", StringTensorType([None, 2]))]
    proto = to_onnx(pipeline, initial_types=types)
    words[0, 0] = "mauve"
    check(gk.compile(proto, target=target), proto, {"numbers": numbers, "words": words})


def test_a_dict_of_features(target):
    rows = [{"a": 1.0, "b": 2.0}, {"b": -1.0, "c": 3.0}, {"a": 0.5}]
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.LogisticRegression()).fit(
        rows, [0, 1, 2]
    )
    types = [("row", DictionaryType(StringTensorType([1]), FloatTensorType([1])))]
    proto = to_onnx(pipeline, initial_types=types)
    model = gk.compile(proto, target=target)
    for row in (*rows, {"c": 1.0, "unknown": 9.0}):
        check(model, proto, {"row": row})
