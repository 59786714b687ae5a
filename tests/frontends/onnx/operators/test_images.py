import io
import sys

import numpy as np
import pytest
from PIL import Image
from support import assert_close, node_model, run_node

import graphkiln as gk


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return np.frombuffer(file.getvalue(), np.uint8)


def pixels(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def test_one_model_decodes_images_of_any_size(target):
    model, _ = node_model("ImageDecoder", png(pixels(1, 1)), pixel_format="BGR", symbolic=True)
    compiled = gk.compile(model, target=target)
    for image in (pixels(3, 5), pixels(20, 1)):
        assert_close(compiled.run({"x0": png(image)})["y0"], image[..., ::-1])


@pytest.mark.parametrize("kept", [0, 10, 200])
def test_a_broken_file_gives_an_empty_image(kept):
    assert run_node("ref", "ImageDecoder", png(pixels(20, 20))[:kept]).shape == (0, 0, 3)


def test_the_error_names_the_missing_extra(monkeypatch):
    encoded = png(pixels(1, 1))
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(gk.UnsupportedError, match=r"graphkiln\[images\]"):
        run_node("ref", "ImageDecoder", encoded)
