"""The ways to damage a model or its feeds. Each takes a `random.Random`, and changes one thing."""

import math

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from graphkiln.frontends.onnx.catalogue import catalogue

SMALL = [-3, -2, -1, -1, 0, 0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 17, 100]
HUGE = [2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**48, 2**62, 2**63 - 1, -(2**31), -(2**40), -(2**63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 3.0, 1e-40, 1e10, 3e38, -3e38, math.inf, -math.inf, math.nan]
TEXTS = [
    "",
    "?",
    "-1",
    "$0",
    "x.0",
    "a b",
    '"; ret void',
    "%s {0}",
    "../x",
    "\0",
    "层",
    "(",
    "...",
    "->",
    "ii->i",
]
DTYPES = [helper.tensor_dtype_to_np_dtype(number) for number in helper.get_all_tensor_dtypes()]
COMMON_DTYPES = [np.dtype(name) for name in ("f4", "f2", "f8", "i8", "i4", "u1", "i1", "u8", "?", "O")]
OPERATORS = catalogue()


def an_integer(rng, old=0):
    return rng.choice(rng.choice([SMALL, SMALL, HUGE, [old // 2, max(old, 0) // 2 * -2, old ^ 1, old ^ 3]]))


def a_dtype(rng):
    return rng.choice(rng.choice([DTYPES, COMMON_DTYPES]))


# ---------------------------------------------------------------- bytes


def damage_bytes(rng, contents):
    at, length = rng.randrange(len(contents)), rng.choice([1, 1, 1, 2, 8])
    piece = contents[at : at + length]
    flipped = bytes([piece[0] ^ 1 << rng.randrange(8)]) + piece[1:]
    new = rng.choice([flipped] * 5 + [rng.randbytes(length)] * 3 + [b"\xff" * length, b"", piece * 2])
    return contents[:at] if rng.random() < 0.03 else contents[:at] + new + contents[at + length :]


# ---------------------------------------------------------------- arrays


def other_values(rng, array):
    array = array.copy()
    if array.size:
        where = rng.choice([slice(None), rng.randrange(array.size), rng.randrange(array.size)])
        new = rng.choice(FLOATS) if "float" in array.dtype.name else an_integer(rng)
        array.reshape(-1)[where] = (
            rng.choice(TEXTS) if array.dtype.kind in "OU" else _cast(np.array(new), array.dtype)
        )
    return array


def other_shape(rng, array):
    shape, axis = list(array.shape), rng.randint(0, array.ndim)
    shape[axis : axis + rng.choice([0, 1, 1, 1])] = rng.choice([[], [0], [0], [1], [1], [2], [3], [5], [33]])
    return np.resize(array, shape) if array.size else _cast(np.zeros(shape), array.dtype)


def other_type(rng, array):
    return _cast(array, a_dtype(rng))


def _cast(array, dtype):
    if dtype.kind == "O":
        return (
            array.astype(str).astype(object)
            if array.dtype.isbuiltin == 1
            else np.full(array.shape, "1", object)
        )
    if array.dtype.kind in "OU":
        return np.ones(array.shape, dtype)
    with np.errstate(all="ignore"):
        return (array if array.dtype.kind in "biuf" else array.real.astype(np.float32)).astype(dtype)


def damage_array(rng, array):
    return rng.choice([other_values, other_values, other_shape, other_shape, other_type])(rng, array)


# ---------------------------------------------------------------- feeds


def damage_feeds(rng, feeds):
    name = rng.choice(list(feeds) or ["x"])
    if rng.random() < 0.02:
        return rng.choice([None, list(feeds.values()), {}, {3: 3}, {**feeds, "more": 1}])
    return {**feeds, name: _damage_feed(rng, feeds.get(name))}


def _damage_feed(rng, feed):
    if isinstance(feed, np.ndarray) and rng.random() < 0.85:
        return damage_array(rng, feed)
    if isinstance(feed, np.ndarray) and rng.random() < 0.5:
        swapped = feed.astype(feed.dtype.newbyteorder()) if feed.dtype.kind in "iuf" else feed.T
        repeated = np.broadcast_to(feed[(*[slice(1)] * feed.ndim, ...)], feed.shape)
        return rng.choice(
            [swapped, repeated, np.flip(feed), np.asfortranarray(feed), np.ma.array(feed), feed.tolist()]
        )
    if isinstance(feed, list) and feed and rng.random() < 0.8:
        at = rng.randrange(len(feed))
        return [*feed[:at], _damage_feed(rng, feed[at]), *feed[at + 1 :]]
    return rng.choice(
        [
            None,
            "text",
            b"bytes",
            1,
            2**70,
            1.5,
            1j,
            [],
            [[1], [1, 2]],
            [None],
            [feed],
            {"a": 1},
            {1: "a"},
            {(): 1.0},
        ]
    )


# ---------------------------------------------------------------- fields


def _within(message):
    """Every message, itself included."""
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _within(inner)


def _pick(rng, model, kind=Message):
    found = [message for message in _within(model) if isinstance(message, kind)]
    return rng.choice(found) if found else kind()


def _edit_list(rng, items, new):
    at = rng.randint(0, max(len(items) - 1, 0))
    items[at : at + rng.choice([0, 1, 1, 1])] = rng.choice([[new], [new], [new], []])


def _value_for(rng, model, field, old):
    if field.enum_type is not None:
        return rng.choice(field.enum_type.values).number
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        text = rng.choice([*TEXTS, *_pick(rng, model, onnx.NodeProto).input])
        return text if field.type == field.TYPE_STRING else rng.choice([text.encode(), b"\xff"])
    return an_integer(rng, old or 0) if field.type == field.TYPE_INT64 else rng.randrange(30)


def any_field(rng, model, feeds, kind=Message):
    """Knows nothing of ONNX. It prefers the fields that are set."""
    message = _pick(rng, model, kind)
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.85 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type is None and field.is_repeated:
        _edit_list(rng, value, _value_for(rng, model, field, rng.choice(value or [0])))
    elif field.message_type is None:
        setattr(message, field.name, _value_for(rng, model, field, value))
    elif field.is_repeated and value and rng.random() < 0.5:
        del value[rng.randrange(len(value))]
    else:
        other = _pick(rng, model, type(value.add() if field.is_repeated else value)).SerializeToString()
        (value[-1] if field.is_repeated else value).ParseFromString(other)


def attribute_value(rng, model, feeds):
    attribute = _pick(rng, model, AttributeProto)
    name = {1: "f", 2: "i", 3: "s", 6: "floats", 7: "ints", 8: "strings"}.get(attribute.type, "type")
    field, value = attribute.DESCRIPTOR.fields_by_name[name], getattr(attribute, name)
    if field.is_repeated:
        _edit_list(rng, value, _value_for(rng, model, field, rng.choice(value or [0])))
    else:
        setattr(attribute, name, _value_for(rng, model, field, value))


def new_attribute(rng, model, feeds):
    node = _pick(rng, model, onnx.NodeProto)
    entry = next((entry for entry in OPERATORS if entry.name == node.op_type and entry.importer), None)
    if entry and entry.importer.attributes:
        name, kinds = rng.choice(list(entry.importer.attributes.items()))
        integers = [an_integer(rng) for _ in range(rng.choice([1, 2, 2, 3, 4]))]
        choices = getattr(kinds[0], "__args__", ())
        usual = {float: rng.choice(FLOATS), str: rng.choice(TEXTS)}.get(kinds[0], integers[0])
        lists = {int: integers, float: [rng.choice(FLOATS)], str: [rng.choice(TEXTS)]}
        value = usual if not choices else lists[choices[0]] if choices[0] in lists else rng.choice(choices)
        node.attribute.append(helper.make_attribute(name, value))


def edge(rng, model, feeds):
    node, other = _pick(rng, model, onnx.NodeProto), _pick(rng, model, onnx.NodeProto)
    if rng.random() < 0.85:
        _edit_list(rng, node.input, rng.choice(["", *node.input, *other.input, *other.output]))
    else:
        _edit_list(rng, node.output, rng.choice(["", "more"]))


def other_operator(rng, model, feeds):
    node, entry = _pick(rng, model, onnx.NodeProto), rng.choice(OPERATORS)
    node.domain, node.op_type = entry.domain, entry.name
    del node.attribute[:]


def other_opset(rng, model, feeds):
    _pick(rng, model, onnx.OperatorSetIdProto).version = rng.randint(0, 30)


def constant(rng, model, feeds):
    tensor = _pick(rng, model, TensorProto)
    if tensor.data_type:
        tensor.CopyFrom(
            numpy_helper.from_array(damage_array(rng, numpy_helper.to_array(tensor)), tensor.name)
        )


def _tensor_inputs(model, feeds):
    return [info for info in model.graph.input if isinstance(feeds.get(info.name), np.ndarray)]


def _declare(info, array, sizes):
    info.CopyFrom(
        helper.make_tensor_value_info(info.name, helper.np_dtype_to_tensor_dtype(array.dtype), sizes)
    )


def input_with_its_feed(rng, model, feeds):
    """The two still agree, so the damage gets past the checks on feeds."""
    if inputs := _tensor_inputs(model, feeds):
        info = rng.choice(inputs)
        feeds[info.name] = array = damage_array(rng, feeds[info.name])
        _declare(info, array, rng.choice([array.shape, [None] * array.ndim]))


def all_of_one_type(rng, model, feeds):
    if inputs := _tensor_inputs(model, feeds):
        old, new = feeds[rng.choice(inputs).name].dtype, a_dtype(rng)
        for info in inputs:
            if feeds[info.name].dtype == old:
                feeds[info.name] = _cast(feeds[info.name], new)
                _declare(info, feeds[info.name], feeds[info.name].shape)


def all_of_one_size(rng, model, feeds):
    sizes = [size for info in _tensor_inputs(model, feeds) for size in feeds[info.name].shape]
    old, new = rng.choice(sizes or [1]), rng.choice([0, 0, 1, 3, 2**31, 2**40, 2**62])
    for info in _tensor_inputs(model, feeds):
        shape = [new if size == old else size for size in feeds[info.name].shape]
        _declare(info, feeds[info.name], shape)
        if new <= 3 and feeds[info.name].size:
            feeds[info.name] = np.resize(feeds[info.name], shape)


def feed_made_constant(rng, model, feeds):
    """Then the compiler meets the damage, and not the run."""
    inputs = _tensor_inputs(model, feeds)
    for info in rng.sample(inputs, min(len(inputs), rng.choice([1, 1, 2, 9]))):
        array = feeds.pop(info.name)
        array = damage_array(rng, array) if rng.random() < 0.6 else array
        model.graph.initializer.append(numpy_helper.from_array(array, info.name))


def sizes_made_symbolic(rng, model, feeds):
    for info in _tensor_inputs(model, feeds):
        _declare(info, feeds[info.name], [None] * feeds[info.name].ndim)


FIELD_DAMAGE = [
    *[any_field, attribute_value, new_attribute, edge, constant, input_with_its_feed, feed_made_constant] * 3,
    other_operator,
    other_opset,
    all_of_one_type,
    all_of_one_size,
]
"""Each changes a model, and perhaps its feeds, in place."""
