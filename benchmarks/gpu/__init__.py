"""The check on a GPU. It installs nothing, so it stands in for two small packages that GPU images lack."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

STAND_INS = {
    "loky": SimpleNamespace(cpu_count=os.cpu_count),
    "platformdirs": SimpleNamespace(user_cache_dir=lambda name: Path.home() / ".cache" / name),
}
sys.modules.update({name: relayout for name, relayout in STAND_INS.items() if not find_spec(name)})
