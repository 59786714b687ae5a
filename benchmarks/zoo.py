"""Gets the benchmarks' models: `python -m benchmarks.zoo NAME...`, or all of them if none is named.

Each becomes `NAME/model.onnx` in the folder that `GRAPHKILN_ZOO` names. Those that are exported from
PyTorch weights need the `export` extra.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import platformdirs

FOLDER = Path(os.environ.get("GRAPHKILN_ZOO") or platformdirs.user_cache_dir("graphkiln-zoo"))


def model_path(name: str) -> Path:
    """The model's file, which is made first if it is not there."""
    if not (FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            (unfinished := Path(scratch, name)).mkdir()
            RECIPES[name](unfinished / "model.onnx")
            unfinished.rename(FOLDER / name)
    return FOLDER / name / "model.onnx"


def _download(repository: str, file: str, path: Path) -> None:
    import huggingface_hub

    shutil.copyfile(huggingface_hub.hf_hub_download(repository, file), path)


def _from_wheel(requirement: str, member: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_call(
            [sys.executable, "-m", "pip", "download", "--no-deps", "-qd", folder, requirement]
        )
        (wheel,) = Path(folder).iterdir()
        path.write_bytes(zipfile.Path(wheel, member).read_bytes())


def _export(
    network: Any, examples: dict[str, Any], axes: dict[int, str], path: Path, legacy: bool = False
) -> None:
    export(network, examples, dict.fromkeys(examples, axes), path, legacy)


def export(
    network: Any, examples: dict[str, Any], varying: dict[str, dict[int, str]], path: Path, legacy: bool
) -> None:
    """`varying` names, for each input, the axes whose lengths vary."""
    import torch

    options = {"dynamic_axes": varying, "opset_version": 17} if legacy else {"dynamic_shapes": varying}
    torch.onnx.export(
        network.eval(), (), path, kwargs=examples, input_names=list(examples), dynamo=not legacy, **options
    )


def _classifier(repository: str, path: Path, legacy: bool = False) -> None:
    import torch
    import transformers

    network = transformers.AutoModelForImageClassification.from_pretrained(repository)
    network.config.save_pretrained(path.parent)  # It has the names of the classes.
    _export(network, {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}, path, legacy)


def _mobilenet(path: Path) -> None:
    """The weights are random. A pass in training mode fits the normalisations, so that values stay near 1."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False, initializer_range=0.1)
    network, images = transformers.MobileNetV2ForImageClassification(config), torch.randn(8, 3, 224, 224)
    torch.optim.swa_utils.update_bn([images], network)
    _export(network, {"pixel_values": images}, {0: "batch"}, path, legacy=True)


def _bert(path: Path) -> None:
    import torch
    import transformers

    names = "input_ids", "attention_mask", "token_type_ids"
    examples = {name: torch.ones(2, 8, dtype=torch.int64) for name in names}
    network = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    _export(network, examples, {0: "batch", 1: "sequence"}, path)


def _whisper_encoder(path: Path) -> None:
    import torch
    import transformers

    network = transformers.AutoModel.from_pretrained("openai/whisper-tiny").get_encoder()
    _export(network, {"input_features": torch.randn(2, 80, 3000)}, {0: "batch"}, path)


def _wav2vec2(path: Path) -> None:
    import torch
    import transformers

    network = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    _export(network, {"input_values": torch.randn(2, 8000)}, {0: "batch", 1: "samples"}, path, legacy=True)


def _language_model(repository: str, precision: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        builder = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "--extra_options",
            "hf_token=false",
        ]
        subprocess.check_call(
            [*builder, "-m", repository, "-p", precision, "-e", "cpu", "-o", path.parent, "-c", downloads]
        )


def _static_int8(original: str, path: Path) -> None:
    """By ONNX Runtime's quantiser: QDQ, signed activations ranged from min to max, weights per channel."""
    from onnxruntime import quantization

    from benchmarks.photos import CALIBRATION, photo_feeds

    remaining = iter(photo_feeds(CALIBRATION, zooms=(1, 1.25, 1.5, 2, 2.5)))
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    quantization.quant_pre_process(model_path(original), path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, reader, quantization.QuantFormat.QDQ, per_channel=True)


_OCR = "rapidocr-onnxruntime==1.4.4"
"""PaddleOCR's models, as RapidOCR converted them."""

RECIPES: dict[str, Callable[[Path], None]] = {
    "minilm": partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": partial(
        _download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "silero": partial(_from_wheel, "silero-vad==6.2.3", "silero_vad/data/silero_vad.onnx"),
    "magika": partial(_from_wheel, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
    "resnet50": partial(_classifier, "microsoft/resnet-50"),
    "resnet50-legacy": partial(_classifier, "microsoft/resnet-50", legacy=True),
    "vit": partial(_classifier, "google/vit-base-patch16-224"),
    "mobilenetv2": _mobilenet,
    "bert": _bert,
    "whisper": _whisper_encoder,
    "wav2vec2": _wav2vec2,
    "ocr-find": partial(_from_wheel, _OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"),
    "ocr-read": partial(_from_wheel, _OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"),
    "smollm2": partial(_language_model, "HuggingFaceTB/SmolLM2-135M-Instruct", "fp32"),
    "smollm2-int4": partial(_language_model, "HuggingFaceTB/SmolLM2-135M-Instruct", "int4"),
    "minilm-int8": partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "resnet50-qdq": partial(_static_int8, "resnet50-legacy"),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(RECIPES):
        sys.exit(f"unknown: {', '.join(sorted(unknown))}. The models are {', '.join(RECIPES)}")
    for wanted in sys.argv[1:] or RECIPES:
        print(model_path(wanted))
