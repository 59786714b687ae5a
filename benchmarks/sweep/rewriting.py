"""Puts a sample of the exported models through ONNX Runtime's optimisers and quantisers."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import onnxruntime as ort
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

from benchmarks.sweep.agreement import distance
from benchmarks.sweep.cases import Case, Record
from benchmarks.sweep.reference import reference_of
from benchmarks.sweep.stages import cause_of

SAMPLE = {
    "timm": ["convnext", "mobilenetv3", "regnet", "resnet"],
    "transformers": [
        "bart",
        "bert",
        "clip",
        "distilbert",
        "gpt2",
        "llama",
        "t5",
        "vit",
        "wav2vec2",
        "whisper",
    ],
}
LARGEST_LOSS = 0.25
"""A rewritten model that is farther than this from the original would excuse almost any answer."""


def _extended(source: Case, path: Path) -> None:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(path)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(source.model, options, providers=["CPUExecutionProvider"])


def _fused(source: Case, path: Path) -> None:
    kind = source.family if source.family in optimizer.MODEL_TYPES else "bert"
    optimizer.optimize_model(str(source.model), kind, opt_level=1).save_model_to_file(str(path))


def _dynamic(source: Case, path: Path) -> None:
    quantization.quantize_dynamic(source.model, path, weight_type=quantization.QuantType.QUInt8)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, case: Case) -> None:
        self.calls = iter(case.arrays("feeds"))

    def get_next(self) -> dict | None:
        return next(self.calls, None)


def _static(form: quantization.QuantFormat, source: Case, path: Path) -> None:
    """Weights have 7 bits, since without VNNI ONNX Runtime's sums of 8-bit products saturate."""
    quantization.quantize_static(
        source.model,
        path,
        _Calibration(source),
        form,
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        # The range of a masked score reaches the lowest float, and leaves no steps for the others.
        op_types_to_quantize=["Conv", "MatMul", "Gemm", "Gather"]
        if source.library == "transformers"
        else None,
    )


def _nbits(source: Case, path: Path) -> None:
    quantiser = MatMulNBitsQuantizer(onnx.load(source.model), block_size=32)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


TOOLS: dict[str, Callable[[Case, Path], None]] = {
    "extended": _extended,
    "fused": _fused,
    "dynamic": _dynamic,
    "qdq": partial(_static, quantization.QuantFormat.QDQ),
    "qoperator": partial(_static, quantization.QuantFormat.QOperator),
    "nbits": _nbits,
}
QUANTISE_ACTIVATIONS = "dynamic", "qdq", "qoperator"


def sample(root: Path) -> list[Case]:
    cases = [
        Case(root, library, family, tool)
        for library in SAMPLE
        for family in SAMPLE[library]
        for tool in TOOLS
    ]
    return [case for case in cases if _source(case).exported]


def rewrite(case: Case) -> Record:
    source = _source(case)
    calls, exact = source.arrays("feeds"), source.arrays("expected")
    try:
        TOOLS[case.form](source, case.model)
    except Exception as error:
        traceback.print_exc()
        return {"verdict": "not exported", "cause": cause_of(error)}
    try:
        expected = list(map(reference_of(case.model), calls))
    except Exception as error:
        return {"verdict": "no reference", "cause": cause_of(error)}
    loss, quantised = distance(expected, exact), case.form in QUANTISE_ACTIVATIONS
    if _operators(case) == _operators(source):
        return {"verdict": "unfit", "cause": "the tool changes nothing"}
    if quantised and not loss <= LARGEST_LOSS:
        return {"verdict": "unfit", "cause": "quantisation ruins the outputs"}
    case.write_arrays("feeds", calls)
    case.write_arrays("expected", expected)
    case.write_arrays("float", exact)
    return {"verdict": "exported", "quantised": quantised, "loss": loss}


def _source(case: Case) -> Case:
    return replace(case, form="torchscript")


def _operators(case: Case) -> list[str]:
    return [node.op_type for node in onnx.load(case.model).graph.node]
