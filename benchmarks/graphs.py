"""Small graphs for the benchmarks of single operators."""

import numpy as np
import onnx
import onnx.parser


def graph(text: str, **weights: np.ndarray) -> bytes:
    """A model from ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> benchmark {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model.SerializeToString()
