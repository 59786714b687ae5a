"""Names what a photo shows.

    python -m benchmarks.zoo resnet50
    python examples/classify.py ~/.cache/graphkiln-zoo/resnet50 photo.jpg

The model is a folder with model.onnx and config.json, or a repository on the Hugging Face Hub with
onnx/model.onnx and config.json. It must take 224 x 224 pixels, scaled as is usual for ImageNet.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import graphkiln as gk

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def fetch(source: str, file: str) -> Path:
    return Path(source, Path(file).name) if Path(source).is_dir() else Path(hf_hub_download(source, file))


def pixels(path: str) -> np.ndarray:
    """The middle square of the photo, upright, as a batch of one with its channels first."""
    photo = ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (224, 224))
    return ((np.asarray(photo) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def classify(source: str, photo: str) -> None:
    labels = json.loads(fetch(source, "config.json").read_bytes())["id2label"]
    model = gk.compile(fetch(source, "onnx/model.onnx"))
    (logits,) = model.run({model.inputs[0].name: pixels(photo)})[model.outputs[0].name]
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        classify(*sys.argv[1:])
    except (gk.Error, OSError) as error:
        sys.exit(str(error))
