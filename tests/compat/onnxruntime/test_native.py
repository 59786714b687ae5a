import numpy as np
import pytest
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln.compat import onnxruntime as stand_in
from graphkiln.compat.onnxruntime import devices

MODEL, X = parse("(float[N] x) => (float[N] y) { y = Neg(x) }").SerializeToString(), normal(5)


def test_the_session_beneath(ort):
    native = ort.InferenceSession(MODEL)._sess
    assert [each.name for each in (*native.inputs_meta, *native.outputs_meta)] == ["x", "y"]
    assert_close(native.run(["y"], {"x": X}, None)[0], -X)
    value = ort.OrtValue.ortvalue_from_numpy(X)._get_c_value()
    assert_close(native.run_with_ort_values({"x": value}, ["y"], None)[0].numpy(), -X)


def test_a_native_binding_takes_devices(ort):
    native, kind, y = ort.InferenceSession(MODEL)._sess, ort.capi._pybind_state.OrtDevice, np.zeros_like(X)
    binding, cpu = ort.SessionIOBinding(native), kind(kind.cpu(), kind.default_memory(), 0)
    binding.bind_input("x", cpu, X.dtype, X.shape, X.ctypes.data)
    binding.bind_output("y", cpu, y.dtype, y.shape, y.ctypes.data)
    native.run_with_iobinding(binding, None)
    assert_close(y, -X)
    binding.clear_binding_outputs()
    binding.bind_input("x", y)
    binding.bind_output("y", cpu)
    native.run_with_iobinding(binding, None)
    assert_close(binding.get_outputs()[0].numpy(), X)


def test_a_binding_and_the_one_beneath_share_their_state(ort):
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    binding._iobinding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X)._ortvalue)
    binding._iobinding.bind_output("y", ort.OrtDevice.make("cpu", 0)._get_c_device())
    session.run_with_iobinding(binding)
    assert_close(binding._iobinding.get_outputs()[0].numpy(), -X)
    assert_close(binding.copy_outputs_to_cpu()[0], -X)


def test_devices(ort):
    gpu = ort.OrtDevice.make("cuda", 2)
    assert (gpu.device_type(), gpu.device_id(), gpu.device_vendor_id()) == (1, 2, 0x10DE)
    cpu = [each for each in ort.get_ep_devices() if each.device.type == ort.OrtHardwareDeviceType.CPU]
    options = ort.SessionOptions()
    options.add_provider_for_devices(cpu, {})
    assert ort.InferenceSession(MODEL, options).get_providers() == [each.ep_name for each in cpu]


def test_each_gpu_is_listed_and_is_not_traded_for_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(devices, "gpu_count", lambda name: 100)
    last, options = stand_in.get_ep_devices()[-1], stand_in.SessionOptions()
    assert (last.device.vendor, last.ep_options) == ("NVIDIA", {"device_id": "99"})
    options.add_provider_for_devices([last], {})
    with pytest.raises(gk.UnsupportedError, match="cannot serve 'CUDAExecutionProvider'"):
        stand_in.InferenceSession(MODEL, options)
