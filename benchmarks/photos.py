"""The photos that come with scikit-image, as a network trained on ImageNet takes them."""

from collections.abc import Sequence

import numpy as np
import skimage.data
from PIL import Image

CALIBRATION = "chelsea", "coffee", "astronaut", "rocket"
OTHERS = "stereo_motorcycle", "camera", "coins", "clock", "brick", "retina", "hubble_deep_field", "grass"
"""These guided the quantiser's design. The next did not."""
HELD_OUT = "immunohistochemistry", "gravel", "cell", "moon", "page", "text", "colorwheel", "microaneurysms"

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo_feeds(names: Sequence[str], zooms: Sequence[float] = (1.15,)) -> list[dict[str, np.ndarray]]:
    """The middle square of each photo at each zoom, in batches of one."""
    return [{"pixel_values": _pixels(name, zoom)} for name in names for zoom in zooms]


def _pixels(name: str, zoom: float) -> np.ndarray:
    data = getattr(skimage.data, name)()
    photo = Image.fromarray(data[0] if isinstance(data, tuple) else data).convert("RGB")
    middle, reach = np.array(photo.size) / 2, min(photo.size) / 2 / zoom
    square = photo.resize((224, 224), box=(*(middle - reach), *(middle + reach)))
    scaled = (np.asarray(square) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(scaled.transpose(2, 0, 1)[None], np.float32)
