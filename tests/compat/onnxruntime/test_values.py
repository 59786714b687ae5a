import numpy as np
import onnx
import pytest
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln.compat import onnxruntime as stand_in

MODEL = parse("(float[N, 3] x) => (y, z) { y = Neg(x)  z = Add(x, x) }").SerializeToString()


def test_a_value_shares_its_array(ort):
    x = normal(2, 3)
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.is_tensor()) == ("cpu", x.ctypes.data, True)
    value.update_inplace(np.ones((2, 3), np.float32))
    assert x.tolist() == np.asarray(value).tolist() == [[1] * 3] * 2
    (y,) = ort.InferenceSession(MODEL).run_with_ort_values(["y"], {"x": value})
    assert_close(y.numpy(), -x)


def test_bound_values_are_read_and_written_at_each_run(ort):
    session, x = ort.InferenceSession(MODEL), normal(2, 3)
    y = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
    binding.bind_output("z")
    binding.bind_ortvalue_output("y", y)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_close(y.numpy(), -x)
        assert_close(binding.get_outputs()[0].numpy(), x + x)
        assert_close(binding.copy_outputs_to_cpu()[1], -x)


def test_binding_by_address(ort):
    session, x, y = ort.InferenceSession(MODEL), normal(2, 3), np.zeros((2, 3), np.float32)
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_close(y, -x)


def test_bad_bindings():
    session = stand_in.InferenceSession(MODEL)
    binding = session.io_binding()
    with pytest.raises(gk.InputError, match="24 bytes at the address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, [2, 3], 0)
    binding.bind_input("x", "cpu", 0, np.float32, [0, 3], 0)  # PyTorch gives this for an empty tensor.
    with pytest.raises(gk.InputError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", stand_in.OrtValue.ortvalue_from_shape_and_type([1, 3], np.float32))
    with pytest.raises(gk.InputError, match=r"'y' is float32\[0, 3\]"):
        session.run_with_iobinding(binding)
