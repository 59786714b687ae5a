"""Clients import exceptions and classes from the modules inside `capi`. This one is all of them."""

import sys

from graphkiln.compat.onnxruntime import *  # noqa: F403
from graphkiln.compat.onnxruntime.errors import *  # noqa: F403
from graphkiln.compat.onnxruntime.packing import *  # noqa: F403

for _name in "onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection":
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
