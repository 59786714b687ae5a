"""Makes `import onnxruntime` give the stand-in.

The folder `site` holds a module and a distribution of that name. With it at the head of the path, imports,
`find_spec` and `importlib.metadata` all find them, here and in each worker that inherits the path.
"""

import importlib
import sys
import warnings
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

NAME = "onnxruntime"
SITE = str(Path(__file__).with_name("site"))
TOOLS = "backend", "datasets", "quantization", "tools", "transformers"
"""The real package's subpackages of plain Python. Where it is installed, they work on top of the stand-in."""


def install() -> None:
    """Make each later `import onnxruntime` give the stand-in, here and in `multiprocessing`'s workers."""
    stand_in, earlier = sys.modules[__package__], sys.modules.get(NAME)
    if earlier is stand_in:
        return
    if hasattr(earlier, "InferenceSession"):
        warnings.warn("onnxruntime was imported before install(); its importers keep it", stacklevel=2)
    for name in [name for name in sys.modules if name.startswith(f"{NAME}.")]:
        del sys.modules[name]
    others = [entry for entry in sys.path if entry != SITE]
    if real := PathFinder.find_spec(NAME, others):
        stand_in.__path__ = [*stand_in.__path__, *(real.submodule_search_locations or ())]
    sys.path[:] = [SITE, *others]
    sys.modules[NAME] = stand_in


def find_subpackage(name: str) -> ModuleType:
    """Left to itself, `from onnxruntime import quantization` would load a second copy, under our name."""
    is_installed = sys.modules.get(NAME) is sys.modules[__package__]
    if name == "capi" or (is_installed and name in TOOLS):
        return importlib.import_module(f"{NAME if is_installed else __package__}.{name}")
    raise AttributeError(f"graphkiln's stand-in for onnxruntime has no attribute {name!r}")
