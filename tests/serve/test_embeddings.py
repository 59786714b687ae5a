import json
import math

import numpy as np
import onnx
import openai
import pytest
from openai.types import CreateEmbeddingResponse
from support import normal, parse
from support.language_model import BEGIN, VOCABULARY, write_folder
from support.safetensors import write_checkpoint
from support.server import serving

import graphkiln as gk
from graphkiln.runtime.options import Options
from graphkiln.serve.catalogue import open_models
from graphkiln.serve.encoders import embedder
from graphkiln.targets.gpu.runtime import device

WIDTH, LENGTH = 8, 40
TABLE = normal(VOCABULARY, WIDTH)
TEXTS = ["Hi", "a much longer text", "Köln"]
GRAPH = """(int64[B, T] input_ids, int64[B, T] attention_mask, int32[B, T] token_type_ids) => (OUTPUTS) {
    types = Cast<to = 7>(token_type_ids)  ids = Add(input_ids, types)  x = Gather(table, ids)
    flags = Cast<to = 1>(attention_mask)  mask = Unsqueeze(flags, two)  seen = Mul(x, mask)
    total = ReduceSum(seen, one)  last_hidden_state = Add(x, total)  logits = Neg(x)
    sentence_embedding = Squeeze(total, one) }"""


def ids(text):
    return [BEGIN, *text.encode()]


def states(text):
    return TABLE[ids(text)] + TABLE[ids(text)].sum(0)


def unit(vector):
    return vector / np.linalg.norm(vector)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def modules(*kinds):
    return [
        {"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", *kinds)
    ]


def write_encoder(folder, files=(), graph="onnx/model.onnx", outputs="last_hidden_state"):
    write_folder(folder)
    for name in "model.onnx", "genai_config.json":
        (folder / name).unlink()
    config = {"architectures": ["BertModel"], "max_position_embeddings": LENGTH}
    for name, contents in ({"config.json": config} | dict(files)).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    if graph:
        (folder / graph).parent.mkdir(exist_ok=True)
        onnx.save(parse(GRAPH.replace("OUTPUTS", outputs), table=TABLE, one=[1], two=[2]), folder / graph)
    return folder


def opened(folder, pooling=None, weights=None):
    return open_models([str(folder)], Options(threads=1), weights, pooling).find(None, embedder.Embedder)[1]


def embed(model, dimensions=None):
    return model.embed([model.tokens(text, "text") for text in TEXTS], dimensions)


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    with serving({"e": opened(write_encoder(tmp_path_factory.mktemp("encoder")), "mean")}) as clients:
        yield lambda given, **fields: clients.openai.embeddings.create(model="e", input=given, **fields)


def test_on_a_gpu(gpu, tmp_path):
    folder = str(write_encoder(tmp_path))
    model = open_models([folder], Options("gpu", threads=1), None, "mean").find(None, embedder.Embedder)[1]
    close(embed(model), [unit(states(text).mean(0)) for text in TEXTS])
    assert device._devices


@pytest.mark.parametrize("batch_tokens", [1, 12, 2048])
@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}, {"dimensions": 3}])
def test_embeddings(create, fields, batch_tokens, monkeypatch):
    monkeypatch.setattr(embedder, "BATCH_TOKENS", batch_tokens)
    expected = [unit(states(text).mean(0)[: fields.get("dimensions")]) for text in TEXTS]
    for given, count in (TEXTS, 3), (TEXTS[0], 1), (list(map(ids, TEXTS)), 3), (ids(TEXTS[0]), 1):
        answer = CreateEmbeddingResponse.model_validate(create(given, **fields).to_dict())
        close([item.embedding for item in answer.data], expected[:count])
        assert [item.index for item in answer.data] == list(range(count))
        assert answer.usage.prompt_tokens == sum(len(ids(text)) for text in TEXTS[:count])


@pytest.mark.parametrize(
    ("given", "fields", "message"),
    [
        (["a", "b" * LENGTH], {}, "input 1 has 41 tokens"),
        pytest.param("a" * 500_000, {}, "far more tokens", id="huge"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([-1], {}, "no token id"),
        ([2**70], {}, "no token id"),
        ([VOCABULARY], {}, "259"),
        ([1.5], {}, "token ids"),
        (["a"] * 2049, {}, "limit is 2048"),
        ("a", {"dimensions": WIDTH + 1}, "only 8 dimensions"),
    ],
)
def test_an_input_is_refused(create, given, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        create(given, **fields)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_lasttoken": True}, lambda x: x[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.mean(0) * math.sqrt(len(x))),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda x: [*x.max(0), *x.mean(0)],
        ),
        ({"pooling_mode": ["mean", "cls"]}, lambda x: [*x.mean(0), *x[0]]),
        ({"pooling_mode": "weightedmean"}, lambda x: np.arange(1, len(x) + 1) @ x / math.comb(len(x) + 1, 2)),
    ],
)
def test_pooling_comes_from_the_folder(tmp_path, settings, pool):
    write_encoder(
        tmp_path, {"modules.json": modules("Pooling"), "Pooling/config.json": settings}, "model.onnx"
    )
    close(embed(opened(tmp_path)), [pool(states(text)) for text in TEXTS])


def test_the_other_settings_of_sentence_transformers(tmp_path):
    files = {
        "modules.json": modules("Pooling", "Normalize"),
        "Pooling/config.json": {"pooling_mode": "cls"},
        "sentence_bert_config.json": {"max_seq_length": 30, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"q": "Q: "}, "default_prompt_name": "q"},
    }
    model = opened(write_encoder(tmp_path, files))
    close(embed(model), [unit(states("q: " + text.lower())[0]) for text in TEXTS])
    with pytest.raises(gk.InputError, match="1 to 30"):
        model.tokens("a" * 27, "text")


def test_a_graph_that_pools_by_itself(tmp_path):
    write_encoder(
        tmp_path, {"modules.json": modules("Dense")}, outputs="last_hidden_state, sentence_embedding"
    )
    close(embed(opened(tmp_path)), [TABLE[ids(text)].sum(0) for text in TEXTS])


POOLED = {"modules.json": modules("Pooling"), "Pooling/config.json": {"pooling_mode": "cls"}}


@pytest.mark.parametrize(
    ("layout", "flags", "message"),
    [
        ({}, {}, "Pass --pooling"),
        ({}, {"pooling": "sum"}, "must be one of"),
        ({}, {"pooling": "mean", "weights": "int4"}, "--int4 and --int8 can apply only"),
        ({"files": POOLED}, {"pooling": "mean"}, "whose files name none"),
        ({"files": POOLED | {"modules.json": modules("Pooling", "Dense")}}, {}, "Dense"),
        ({"files": POOLED | {"Pooling/config.json": {"pooling_mode": "sum"}}}, {}, "asks for the pooling"),
        ({"files": {"modules.json": modules("Pooling")}}, {}, "cannot read"),
        ({"files": {"modules.json": [{"type": "Pooling", "path": "../x"}]}}, {}, "not inside"),
        ({"files": {"modules.json": {}}}, {}, "modules.json"),
        ({"outputs": "sentence_embedding"}, {"pooling": "mean"}, "whose files name none"),
        ({"outputs": "logits"}, {}, "gives no embeddings"),
        ({"graph": None}, {}, "has no onnx/model.onnx"),
    ],
)
def test_a_model_is_refused(tmp_path, layout, flags, message):
    with pytest.raises(gk.Error, match=message):
        opened(write_encoder(tmp_path, **layout), **flags)


BERT = {
    "model_type": "bert",
    "hidden_size": WIDTH,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "hidden_act": "gelu",
    "vocab_size": VOCABULARY,
    "type_vocab_size": 2,
    "max_position_embeddings": LENGTH,
    "layer_norm_eps": 0.1,
}


def bert(tokens, weights):
    """The last hidden state. It makes up each weight as it first needs it."""

    def weight(name, *shape):
        return weights.setdefault(name, normal(*shape, seed=len(weights)) / 2)

    def linear(x, name, width=WIDTH):
        return x @ weight(f"{name}.weight", width, x.shape[1]).T + weight(f"{name}.bias", width)

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1)
        return x * weight(f"{name}.LayerNorm.weight", WIDTH) + weight(f"{name}.LayerNorm.bias", WIDTH)

    tables = ("word", VOCABULARY, tokens), ("token_type", 2, 0), ("position", LENGTH, slice(len(tokens)))
    x = norm(
        sum(weight(f"embeddings.{t}_embeddings.weight", n, WIDTH)[at] for t, n, at in tables), "embeddings"
    )
    for layer in "encoder.layer.0", "encoder.layer.1":
        q, k, v = (
            linear(x, f"{layer}.attention.self.{p}").reshape(-1, 2, 4) for p in ("query", "key", "value")
        )
        scores = np.exp(np.einsum("qhd,khd->qhk", q, k) / 2)
        mixed = np.einsum("qhk,khd->qhd", scores / scores.sum(2, keepdims=True), v).reshape(x.shape)
        x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        inner = linear(x, f"{layer}.intermediate.dense", 12)
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + linear(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x


@pytest.mark.parametrize("root", ["", "bert."])
def test_a_bert_checkpoint(tmp_path, root):
    weights = {}
    expected = [bert(ids(text), weights)[0] for text in TEXTS]
    write_encoder(tmp_path, POOLED | {"config.json": BERT}, graph=None)
    write_checkpoint(
        tmp_path, {root + name: x for name, x in (weights | {"pooler.dense.bias": TABLE}).items()}
    )
    close(embed(opened(tmp_path)), expected)
    for name, value in ("model_type", "mpnet"), ("is_decoder", True), ("window", 3), ("num_hidden_layers", 1):
        (tmp_path / "config.json").write_text(json.dumps(BERT | {name: value}))
        with pytest.raises(gk.UnsupportedError, match=f"{name}|layer.1"):
            opened(tmp_path)
