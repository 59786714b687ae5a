import array

import numpy as np
import pytest
from support import assert_close, normal

import graphkiln as gk
from graphkiln.compat import migraphx


@pytest.mark.parametrize(
    ("lens", "strides", "size", "traits"),
    [
        ([2, 3], None, 24, "packed standard"),
        ([2, 3], [1, 2], 24, "packed transposed"),
        ([2, 3], [0, 1], 12, "broadcasted"),
        ([2, 3], [4, 1], 28, ""),
        ([], None, 4, "packed broadcasted standard scalar"),
    ],
)
def test_the_traits_of_a_shape(lens, strides, size, traits):
    shape = migraphx.shape(lens=lens, strides=strides)
    names = "packed", "transposed", "broadcasted", "standard", "scalar", "dynamic"
    assert [name for name in names if getattr(shape, name)()] == traits.split()
    assert shape.bytes() == size
    assert migraphx.generate_argument(shape).get_shape() == shape


def test_the_spellings_of_a_shape():
    shape = migraphx.shape(type="int64_type", lens=[2, 3])
    assert shape == migraphx.shape(type="int64_t", lens=(2, 3)) != migraphx.shape(lens=[2, 3])
    assert shape.type() == migraphx.shape.type_t.int64_type
    assert (repr(shape), shape.type_size(), shape.elements()) == ("int64_type, {2, 3}, {3, 1}", 8, 6)
    dynamic = migraphx.shape(type="half", dyn_dims=[migraphx.shape.dynamic_dimension(1, 4, {2})])
    assert (dynamic.type_string(), dynamic.dynamic(), dynamic.dyn_dims()[0].max) == ("half_type", True, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: migraphx.shape(type="complex"),
        lambda: migraphx.shape(lens=[2, 3], strides=[1]),
        lambda: migraphx.shape(lens=[-2]),
        lambda: migraphx.shape(dyn_dims=[{"min": 1, "max": 4}]).lens(),
        lambda: migraphx.create_argument(migraphx.shape(lens=[2]), [1, 2, 3]),
        lambda: migraphx.argument_from_pointer(migraphx.shape(), 0),
    ],
)
def test_bad_shapes_and_values(call):
    with pytest.raises(gk.InputError):
        call()


def test_an_argument_is_a_view_of_any_buffer_and_a_buffer_itself():
    numbers = array.array("f", range(6))
    made = migraphx.argument(memoryview(numbers).cast("B").cast("f", [2, 3]))
    numbers[0] = 9
    assert made.tolist() == np.frombuffer(made, np.float32).tolist() == [9, 1, 2, 3, 4, 5]
    assert made.data_ptr() == numbers.buffer_info()[0]
    assert (made == migraphx.create_argument(made.get_shape(), numbers)) is True
    assert (made != migraphx.fill_argument(made.get_shape(), 1)) is True
    for result in np.array(made), np.abs(made), np.reshape(made, (2, 3)), np.concatenate([made]):
        assert result.tolist() == [[9, 1, 2], [3, 4, 5]]


def test_a_pointer_is_read_by_its_strides():
    x = normal(2, 3)
    shape = migraphx.argument(x.T).get_shape()
    assert_close(np.array(migraphx.argument_from_pointer(shape, x.ctypes.data)), x.T)


def test_generated_values_follow_the_seed():
    first, again, other = (migraphx.generate_argument(migraphx.shape(lens=[9]), seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_permutation_orders_the_axes_in_memory():
    assert migraphx.shape(lens=[2, 3, 4, 5], permutation=[0, 2, 3, 1]).strides() == [60, 1, 15, 3]
    with pytest.raises(gk.InputError, match="not a permutation"):
        migraphx.shape(lens=[2, 3], permutation=[0, 0])


@pytest.mark.parametrize(
    "shape",
    [migraphx.shape("bf16", [2, 3], [1, 2]), migraphx.shape("int64", []), migraphx.shape(lens=[0, 2])],
    ids=str,
)
def test_an_argument_is_saved_with_its_shape(tmp_path, shape):
    saved, path = migraphx.generate_argument(shape), tmp_path / "argument.msgpack"
    migraphx.argument.save(saved, str(path))
    loaded = migraphx.argument.load(str(path))
    assert (loaded, loaded.get_shape()) == (saved, saved.get_shape())
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(RuntimeError, match="is not an argument"):
        migraphx.argument.load(path)
