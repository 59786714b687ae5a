from typing import NamedTuple

import onnx
import pytest
from support import parse

from graphkiln.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def graphkiln(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. It takes words, or one string to be split at its spaces."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        with pytest.raises(SystemExit) as stop:
            main(words[0].split() if len(words) == 1 else words)
        return Outcome(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def save(tmp_path):
    """Writes model.onnx, from a `ModelProto` or from what `support.parse` takes."""

    def write(model, **keywords):
        onnx.save(parse(model, **keywords) if isinstance(model, str) else model, tmp_path / "model.onnx")

    return write
