"""`.ci/install` checks that the command in the message works."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_extra_that_a_message_names_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    named = set(re.findall(r'needs_extra\(\s*"(\w+)"', source))
    assert {"hub", "images", "llm"} <= named <= extras.keys()
