import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, run_node

import graphkiln as gk


def as_complex(x):
    return x[..., 0] + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def as_parts(x):
    return np.stack([x.real, x.imag] if np.iscomplexobj(x) else [x], -1).astype(np.float32)


@pytest.mark.parametrize(
    ("parts", "inverse", "onesided", "transform"),
    [
        (1, 0, 0, np.fft.fft),
        (2, 0, 0, np.fft.fft),
        (1, 0, 1, np.fft.rfft),
        (2, 1, 0, np.fft.ifft),
        (2, 1, 1, np.fft.irfft),
    ],
)
def test_dft_of_any_length(target, parts, inverse, onesided, transform):
    x = normal(2, 9, 3, parts)
    compiled = gk.compile(
        node_model("DFT", x, 9, Const(1), inverse=inverse, onesided=onesided)[0], target=target
    )
    for length in (1, 6, 9, 16, 23):
        assert_close(
            compiled.run({"x0": x, "x1": length})["y0"], as_parts(transform(as_complex(x), length, 1))
        )
    assert compiled.stats.compilations == 1


@pytest.mark.parametrize("length", [7, 2048])
def test_dft_of_a_fixed_length(length):
    x = normal(2, length, 1)
    expected = as_parts(np.fft.rfft(as_complex(x)))
    assert_close(run_node("ref", "DFT", x, onesided=1), expected, atol=1e-4)


def test_stft_of_speech_is_native(target):
    window = np.hanning(40).astype(np.float32)
    signal = normal(1, 40, 1)
    model, _ = node_model("STFT", signal, Const(16), Const(window))
    for axis in (0, 1):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    compiled = gk.compile(model, target=target)
    for signal in (normal(1, 40, 1), normal(2, 333, 1)):
        frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], 40, 1)[:, ::16]
        assert_close(compiled.run({"x0": signal})["y0"], as_parts(np.fft.rfft(frames * window)))
    assert compiled.stats.compilations == 1
    assert target == "ref" or compiled.stats.host_steps == 0


def test_mel_weights_with_bands_that_change(target):
    model, feeds = node_model("MelWeightMatrix", 8, 16, 16000, np.float32(20), np.float32(7600))
    compiled = gk.compile(model, target=target)
    for bands, length in ((8, 16), (80, 400), (23, 511)):
        feeds |= {"x0": np.array(bands), "x1": np.array(length)}
        assert_close(compiled.run(feeds)["y0"], *onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("DFT", (normal(2, 4, 3),)),
        ("DFT", (normal(2, 4, 1), 0)),
        ("DFT", (normal(2, 4, 1), None, -1)),
        ("STFT", (normal(1, 8, 1), 0)),
        ("STFT", (normal(1, 8, 1), 2, None, 9)),
        ("STFT", (normal(1, 8, 1), 2, normal(3), 4)),
        ("HannWindow", (-1,)),
    ],
)
def test_bad_arguments_are_refused(name, operands):
    with pytest.raises(gk.Error, match=f"{name} 'node'"):
        run_node("ref", name, *operands)
