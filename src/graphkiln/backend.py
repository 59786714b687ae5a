"""graphkiln as an `onnx.backend`. Keyword arguments are those of `gk.compile`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.runtime.model import Model, compile


class PreparedModel(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs: Callable[..., tuple[Any, ...]] = namedtupledict(
            "Outputs", [spec.name for spec in model.outputs]
        )

    def run(self, inputs: Any) -> tuple[Any, ...]:  # type: ignore[override]
        """Take feeds by name, in the model's order, or as one array. Index the result by position or name."""
        feeds = _by_name([spec.name for spec in self.model.inputs], inputs)
        results = self.model.run(feeds)
        return self._outputs(*(results[spec.name] for spec in self.model.outputs))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Only the device counts, so that a model that cannot run is an error and never a skipped test."""
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
    if not supports_device(device):
        raise UnsupportedError(f"the device {device!r} is not supported; choose 'CPU'")
    # ONNX's test runner passes its tolerances along with the backend's options.
    options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    return PreparedModel(compile(model, **options))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on tensors. `outputs_info` is not needed, since the types of the outputs are inferred."""
    feeds = {name: np.asarray(x) for name, x in _by_name(list(filter(None, node.input)), inputs).items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid(node.domain, opset_version or onnx.defs.onnx_opset_version())
    model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
    return run_model(model, feeds, device, **options)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    feeds = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(feeds) != len(names):
        raise InputError(f"the inputs are {list(names)}, but {len(feeds)} are fed")
    return dict(zip(names, feeds))
