from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import assert_close, normal, onnxruntime_outputs
from support.attention import attend, merge, rotary_tables, rotate, split

import graphkiln as gk

INPUTS = [
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total", "cos", "sin", "position_ids"),
    *("bias", "sinks", "k_scale", "v_scale", "q_norm", "k_norm", "query_seqlens"),
]
STATIC_AXES = {"query": 2, "key": 2, "value": 2, "bias": 1}


@dataclass
class Layer:
    """One node, with feeds for it and a naive meaning."""

    heads: int = 4
    kv_heads: int = 2
    size: int = 16
    packed: bool = False
    pairs: int = 0
    extras: tuple[str, ...] = ()
    attributes: dict = field(default_factory=dict)
    dtype: type = np.float32

    def constants(self):
        found = dict(zip(("cos", "sin"), rotary_tables(200, self.pairs, self.dtype))) if self.pairs else {}
        for seed, (name, size) in enumerate(
            {"sinks": self.heads, "q_norm": self.size, "k_norm": self.size}.items()
        ):
            if name in self.extras:
                found[name] = normal(size, dtype=self.dtype, seed=seed)
        return found

    def model(self, outputs=3):
        constants, feeds = self.constants(), self.feeds([1], 1, 0)
        names = [name if name in constants or name in feeds else "" for name in INPUTS]
        while not names[-1]:
            names.pop()
        results = ["y", "present_key", "present_value", "scores"][:outputs]
        node = helper.make_node(
            *("GroupQueryAttention", names, results, "layer"),
            domain="com.microsoft",
            num_heads=self.heads,
            kv_num_heads=self.kv_heads,
            do_rotary=int(self.pairs > 0),
            **self.attributes,
        )
        inputs = []
        for name, x in feeds.items():
            shape = [size if axis == STATIC_AXES.get(name) else None for axis, size in enumerate(x.shape)]
            inputs.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
            )
        graph = helper.make_graph(
            *([node], "test", inputs),
            [helper.make_empty_tensor_value_info(name) for name in results],
            [numpy_helper.from_array(x, name) for name, x in constants.items()],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, lengths, tokens, past, counts=None):
        """`lengths` counts the new tokens too. What the past holds beyond the earlier ones is NaN."""
        batch, lengths = len(lengths), np.array(lengths, np.int32)
        new = np.minimum(lengths, tokens) if counts is None else np.array(counts, np.int32)
        total = max(lengths - new) + tokens
        parts = {
            name: normal(batch, tokens, heads * self.size, dtype=self.dtype, seed=seed)
            for seed, (name, heads) in enumerate(zip(INPUTS, (self.heads, self.kv_heads, self.kv_heads)))
        }
        feeds = {"query": np.concatenate(list(parts.values()), 2)} if self.packed else parts
        for seed, name in enumerate(("past_key", "past_value")):
            feeds[name] = normal(batch, self.kv_heads, past, self.size, dtype=self.dtype, seed=seed)
            for entry, earlier in enumerate(lengths - new):
                feeds[name][entry, :, earlier:] = np.nan
        optional = {
            "position_ids": np.random.default_rng(total).integers(0, 50, (batch, tokens)),
            "bias": normal(batch, 1, tokens, total, dtype=self.dtype),
            "query_seqlens": new,
        }
        feeds |= {"seqlens_k": lengths - 1, "total": np.array(total, np.int32)}
        return feeds | {name: x for name, x in optional.items() if name in self.extras}

    def check(self, feeds, outputs):
        given, option = feeds | self.constants(), self.attributes.get
        packed = given["query"] if self.packed else np.concatenate([given[name] for name in INPUTS[:3]], 2)
        heads = split(packed, self.heads + 2 * self.kv_heads).astype(np.float64)
        queries, keys, values = np.split(heads, [self.heads, self.heads + self.kv_heads], 1)
        tokens, after = queries.shape[2], given["seqlens_k"] + 1
        new = given.get("query_seqlens", np.minimum(after, tokens))
        before = after - new
        if "q_norm" in given:
            queries, keys = (
                x / np.sqrt((x * x).mean(3, keepdims=True) + 1e-6) * given[name]
                for x, name in ((queries, "q_norm"), (keys, "k_norm"))
            )
        if self.pairs:
            positions = given.get("position_ids", before[:, None] + np.arange(tokens))
            if "position_ids" in given and given["total"] == tokens:
                positions = np.tile(positions[0, 0] + np.arange(tokens), (len(after), 1))
            turn = given["cos"], given["sin"], positions, option("rotary_interleaved")
            queries, keys = rotate(queries, *turn), rotate(keys, *turn)
        caches = np.zeros((2, len(after), self.kv_heads, given["total"], self.size))
        for cache, past, added in zip(caches, (given["past_key"], given["past_value"]), (keys, values)):
            for n in range(len(after)):
                cache[n, :, : after[n]] = np.concatenate([past[n, :, : before[n]], added[n, :, : new[n]]], 1)

        def sees(n, i, j):
            distance = before[n] + i - j
            return j < after[n] and (
                not option("causal", 1) or 0 <= distance < option("local_window_size", 999)
            )

        sinks = given.get("sinks", np.zeros(self.heads) if option("smooth_softmax") else None)
        y, weights = attend(
            queries, *caches, sees, option("scale"), option("softcap"), given.get("bias"), sinks
        )
        assert outputs[1].shape[2] == max(given["total"], given["past_key"].shape[2])
        for n in range(len(after)):
            assert_close(outputs[0][n, : new[n]], merge(y)[n, : new[n]].astype(self.dtype))
            for present, cache in zip(outputs[1:3], caches):
                assert_close(present[n, :, : after[n]], cache[n, :, : after[n]].astype(self.dtype))
            if option("qk_output"):
                assert_close(outputs[3][n, :, : new[n]], weights[n, :, : new[n]].astype(self.dtype))


LAYERS = {
    "plain": Layer(),
    "packed rotary": Layer(9, 3, 32, packed=True, pairs=16, attributes={"scale": 0.3}),
    "partial interleaved window": Layer(
        5, 1, 24, pairs=8, attributes={"rotary_interleaved": 1, "local_window_size": 5, "smooth_softmax": 1}
    ),
    "ids bias sinks cap": Layer(
        2, 2, pairs=8, extras=("position_ids", "bias", "sinks"), attributes={"softcap": 1.5}
    ),
    "norms bidirectional": Layer(size=7, extras=("q_norm", "k_norm"), attributes={"causal": 0}),
    "float16": Layer(pairs=8, dtype=np.float16),
    "bfloat16": Layer(packed=True, dtype=ml_dtypes.bfloat16),
}


def steps(seed):
    """Lengths, new tokens and the length of the past: prompts, single tokens, and several on a past."""
    rng = np.random.default_rng(seed)
    yield from [([1], 1, 0), ([7, 3, 1], 7, 0), ([70], 70, 0), ([131], 1, 130), ([9], 4, 64)]
    for tokens in (1, 1, 3, 18):
        earlier = rng.integers(0, 90, rng.integers(1, 4))
        yield earlier + tokens, tokens, max(earlier) + rng.choice([0, 0, 1, 25])


@pytest.mark.parametrize("name", LAYERS)
def test_one_compilation_serves_every_step(target, name):
    layer = LAYERS[name]
    model = gk.compile(layer.model(), target=target)
    for step in steps(len(name)):
        feeds = layer.feeds(*step)
        layer.check(feeds, list(model.run(feeds).values()))
    assert model.stats.compilations == 1
    assert target == "ref" or model.stats.host_steps == 0


@pytest.mark.parametrize("name", ["packed rotary", "partial interleaved window", "ids bias sinks cap"])
@pytest.mark.parametrize("step", [([6], 6, 0), ([9], 1, 8), ([9], 3, 6)])
def test_the_naive_meaning_is_onnxruntimes(name, step):
    layer = Layer(**vars(LAYERS[name]) | {"size": 32})
    feeds = layer.feeds(*step)
    layer.check(feeds, onnxruntime_outputs(layer.model(), feeds))


def test_padded_chunks_and_idle_entries(target):
    layer = Layer(pairs=8, extras=("query_seqlens",))
    feeds = layer.feeds([12, 5, 7, 2], 4, 8, counts=[4, 1, 0, 2])
    model = gk.compile(layer.model(), target=target)
    layer.check(feeds, list(model.run(feeds).values()))
    with pytest.raises(gk.InputError, match="'query_seqlens' must be between"):
        model.run(feeds | {"query_seqlens": [5, 1, 0, 2]})


def test_the_weights_as_an_output(target):
    layer = Layer(extras=("sinks",), attributes={"qk_output": 2})
    feeds = layer.feeds([9], 3, 6)
    layer.check(feeds, list(gk.compile(layer.model(4), target=target).run(feeds).values()))


@pytest.mark.parametrize("capacity", [4, 7])
def test_a_windowed_cache_evicts_as_onnxruntime_does(target, capacity):
    layer = Layer(pairs=8, attributes={"local_window_size": 4, "sliding_window_cache": 1})
    proto = layer.model()
    model = gk.compile(proto, target=target)
    ours = theirs = [np.zeros((1, 2, capacity, 16), np.float32)] * 2
    length = 0
    for tokens in (3, 1, 1, 1, 1, 1, 9, 1, 2):
        length += tokens
        feeds = layer.feeds([length], tokens, capacity)
        feeds = {name: x * length if name in INPUTS[1:3] else x for name, x in feeds.items()}
        y, *ours = model.run(feeds | dict(zip(INPUTS[3:5], ours))).values()
        expected, *theirs = onnxruntime_outputs(proto, feeds | dict(zip(INPUTS[3:5], theirs)))
        assert_close(y, expected, atol=1e-4)
        resident = length
        while resident > capacity:
            resident -= capacity - 3
        for actual, wanted in zip(ours, theirs):
            assert_close(actual[:, :, :resident], wanted[:, :, :resident])


def test_lengths_that_cannot_be(target):
    layer = Layer(pairs=8, extras=("bias",))
    model, feeds = gk.compile(layer.model(), target=target), layer.feeds([6], 1, 5)
    for change, complaint in [
        ({"seqlens_k": [6]}, "beyond the cache"),
        ({"seqlens_k": [2**31 - 1]}, "beyond the cache"),
        ({"total": 5}, "beyond the cache"),
        ({"seqlens_k": [-1]}, "must not be negative"),
        ({"total": -1}, "too small"),
        ({"seqlens_k": [5, 5]}, "the batch has"),
        ({"bias": feeds["bias"][..., :5]}, "too short"),
        (layer.feeds([201], 1, 200), "out of range"),
    ]:
        with pytest.raises(gk.InputError, match=f"GroupQueryAttention 'layer'.*{complaint}"):
            model.run(feeds | change)


@pytest.mark.parametrize(
    ("layer", "error", "complaint"),
    [
        (Layer(5, 2), gk.ModelError, "cannot be shared evenly"),
        (Layer(pairs=9), gk.ModelError, "no 9 pairs"),
        (Layer(extras=("q_norm",)), gk.ModelError, "must be given together"),
        (Layer(attributes={"local_window_size": 0}), gk.ModelError, "must be positive"),
        (Layer(attributes={"sliding_window_cache": 1}), gk.ModelError, "needs a 'local_window_size'"),
        (Layer(attributes={"k_quant_type": "PER_TENSOR"}), gk.UnsupportedError, "k_quant_type"),
    ],
)
def test_refusals(layer, error, complaint):
    with pytest.raises(error, match=complaint):
        gk.compile(layer.model(), target="ref").run(layer.feeds([1], 1, 0))


def with_stand_ins(layer, stand_in):
    """The layer's model, with one constant for both its key and its value."""
    model = layer.model()
    model.graph.initializer.append(numpy_helper.from_array(stand_in, "stand_in"))
    model.graph.node[0].input[1:3] = ["stand_in"] * 2
    model.graph.input.sort(key=lambda given: given.name in ("key", "value"))
    del model.graph.input[len(model.graph.input) - 2 * (not layer.packed) :]
    return model


@pytest.mark.parametrize(("lengths", "tokens"), [([5, 5], 5), ([7, 4], 1), ([9, 9], 3)])
def test_a_layer_with_no_new_keys_attends_to_the_cache_of_another(target, lengths, tokens):
    layer = Layer(pairs=8, attributes={"local_window_size": 3})
    feeds = layer.feeds(lengths, tokens, 12)
    y, *caches = gk.compile(layer.model(), target=target).run(feeds).values()
    borrower = gk.compile(with_stand_ins(layer, normal(2, 0, 32)), target=target)
    given = {name: feeds[name] for name in ("query", "seqlens_k", "total")}
    found = borrower.run(given | dict(zip(("past_key", "past_value"), caches)))
    for actual, expected in zip(found.values(), (y, *caches), strict=True):
        assert_close(actual, expected)


def test_placeholders_for_the_keys_and_values_of_a_packed_query(target):
    layer = Layer(packed=True)
    feeds = layer.feeds([6, 4], 1, 8)
    layer.check(feeds, [*gk.compile(with_stand_ins(layer, normal(1)), target=target).run(feeds).values()])
