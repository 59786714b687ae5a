import io
import sys

import pytest
from support import parse

HOSTILE = "[bold red]\x1b[2J\x9b\u202e:smile:[/x]"
SHOWN = r"[bold red]\x1b[2J\x9b\u202e:smile:[/x]"


@pytest.mark.parametrize(
    "words", ["run", "params", "read", "compile --plan", "perf -n 1", "verify", "run --fill0 absent"]
)
def test_names_from_a_model_stay_text(graphkiln, save, words):
    model = parse("(float[N] x) => (y) { y = Neg(x) }")
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = graph.node[0].name = HOSTILE
    graph.output[0].name = graph.node[0].output[0] = HOSTILE + "y"
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N" + HOSTILE
    save(model)
    _, out, err = graphkiln(f"{words} model.onnx")
    assert SHOWN in (out or err)
    assert (out + err).replace("\n", "").isprintable()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_shows_on_a_terminal_only(graphkiln, save, monkeypatch):
    save("(float[N, 37] x) => (y) { y = Softmax(x) }")
    monkeypatch.setenv("TERM", "xterm")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal := Terminal())
        graphkiln("compile model.onnx")
    assert "Compiling" in terminal.getvalue()
    assert graphkiln("compile model.onnx --batch 2").err == ""
