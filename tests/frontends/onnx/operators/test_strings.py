import numpy as np
import pytest
from support import assert_close, node_model, onnxruntime_outputs, run, run_node

import graphkiln as gk


def text(*items):
    return np.array(items, object)


def check(target, op_type, *inputs, **keywords):
    proto, feeds = node_model(op_type, *inputs, symbolic=True, **keywords)
    for actual, expected in zip(run(proto, feeds, target), onnxruntime_outputs(proto, feeds), strict=True):
        assert_close(actual, expected)


def test_concat_broadcasts(target):
    check(target, "StringConcat", text(["a"], ["ü"]), text("", "b", "cd"))
    check(target, "StringConcat", np.array("a", object), np.array("b", object))


@pytest.mark.parametrize("attributes", [{}, {"delimiter": "--"}, {"delimiter": " ", "maxsplit": 1}])
def test_split(target, attributes):
    check(target, "StringSplit", text(["a b  c", " x--y "], ["a----b", "é"]), outputs=2, **attributes)


@pytest.mark.parametrize(
    ("words", "attributes", "expected"),
    [
        (["The", "Öl", "the"], {"case_change_action": "LOWER"}, ["öl"]),
        (["The", "Öl", "the"], {"is_case_sensitive": 1, "case_change_action": "UPPER"}, ["THE", "ÖL"]),
        ([["THE", "the"]], {}, [[""]]),
    ],
)
def test_normalizer(target, words, attributes, expected):
    actual = run_node(target, "StringNormalizer", text(*words), stopwords=["the"], **attributes)
    assert_close(actual, text(*expected))


SAMPLES = text("abc", "ABC", "éà", "ÉÀ", "123", "١٢٣", "a b", "a\vb", "a.c", "a-]", "[&", "a\n", "", "λ9_")


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w+", r"\d+", r"\D\S\W?", r"a\sb", r"[\w.]+", r"[^\W\d]+", r"\b\w+\b.*"),
        *(r"[[:alpha:]]+", r"[[:^digit:][:space:]]*", r"[]a-]+", r"[[&&]+"),
        *(r"\pL+", r"\p{Lu}+", r"[\P{L}a]+", r"\p{^Nd}*", r"(?i)éà|abc"),
        *(r"\Qa.c\E", r"\x{e9}\x{E0}", r"^a.?$", r"(?s)\Aa.\z", r"(?P<x>a)(?<y>b)c"),
    ],
)
def test_patterns_mean_what_they_mean_to_re2(pattern):
    check("ref", "RegexFullMatch", SAMPLES, pattern=pattern)


@pytest.mark.parametrize("pattern", ["(a", "[a", r"\p{Greek}", "[[:word:][:none:]]"])
def test_a_pattern_that_cannot_be_read_is_refused(pattern):
    with pytest.raises(gk.UnsupportedError, match="cannot be read"):
        run_node("ref", "RegexFullMatch", SAMPLES, pattern=pattern)


GRAMS = {"ngram_counts": [0, 3, 7], "ngram_indexes": [0, 1, 2, 3, 4, 5], "max_gram_length": 3}
POOL = [0, 1, 2, 0, 1, 2, 2, 1, 0, 2]


@pytest.mark.parametrize(("mode", "skips", "shortest"), [("TF", 0, 1), ("IDF", 1, 2), ("TFIDF", 3, 1)])
def test_n_grams_of_integers_and_of_strings(target, mode, skips, shortest):
    tokens = np.random.default_rng(0).integers(0, 4, (3, 20))
    shared = {"mode": mode, "max_skip_count": skips, "min_gram_length": shortest, **GRAMS}
    shared["weights"] = [0.5, 1.0, 1.5, 2.0, 2.5, 3.0]
    check(target, "TfIdfVectorizer", tokens, pool_int64s=POOL, **shared)
    words = tokens[0].astype(str).astype(object)
    check(target, "TfIdfVectorizer", words, pool_strings=list(map(str, POOL)), **shared)


def test_a_pool_that_ends_within_an_n_gram_is_refused():
    attributes = {"mode": "TF", "max_skip_count": 0, "min_gram_length": 1, "pool_int64s": POOL[:-1], **GRAMS}
    with pytest.raises(gk.ModelError, match="whole 3-grams"):
        run_node("ref", "TfIdfVectorizer", np.arange(3), **attributes)


SENTENCES = text(["The kiln, ab abc; né 12x", ""], ["a\nb  c--d", "aab"])


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b", "mark": 1},
        {"tokenexp": "[a-z]*", "mincharnum": 2},
        {"tokenexp": "a|ab|abc"},
        {"tokenexp": "(?i)a?(ab)?|t"},
        {"tokenexp": "."},
        {"tokenexp": "none", "mark": 1},
        {"separators": [""], "mark": 1},
        {"separators": [" ", "-|--", "[,;]"], "mincharnum": 2},
    ],
)
def test_tokenizer(target, attributes):
    defaults = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
    check(target, "Tokenizer", SENTENCES, domain="com.microsoft", **defaults | attributes)


@pytest.mark.parametrize("attributes", [{}, {"positive": 0, "seed": 2**32 - 5}])
def test_murmur_hash(target, attributes):
    numbers = np.array([[0, -3], [7, 2**20]])
    for x in text("", "a", "kiln", "größe", "abc", "a\0", "eleven long"), *map(numbers.astype, "iIlfd"):
        check(target, "MurmurHash3", x, domain="com.microsoft", **attributes)
