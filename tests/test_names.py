"""Whatever a model calls its parts, the names stay text."""

import pytest
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln.targets.cpu.llvm.function import Function

MARK = "Qz9"
NAMES = [f"../../{MARK}", f'{MARK}"; ret void }} %s {{0}} \\ \n\0 层']
OUR_OWN = ["m", "$0"]


def renamed(name):
    graph = """(float[N, 4] x) => (y) {
        p = MatMul(x, w)  s = Softmax(p)  at = NonZero(s)  y = Gather<axis = 1>(p, at) }"""
    model = parse(graph, w=normal(4, 5))
    model.graph.name = model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name + "w"
    for node in model.graph.node:
        node.name = name
    return model


@pytest.mark.parametrize("name", NAMES + OUR_OWN)
def test_a_name_reaches_no_generated_code_and_no_path(name, tmp_path, empty_cache, monkeypatch):
    functions, start = [], Function.__init__

    def note(function, *args, **keywords):
        functions.append(function)
        start(function, *args, **keywords)

    monkeypatch.setattr(Function, "__init__", note)
    (path := tmp_path / "model.onnx").write_bytes(renamed(name).SerializeToString())
    expected = gk.compile(renamed("plain"), target="ref").run({"plain": normal(3, 4)})["y"]
    for _ in "cold", "warm":
        assert_close(gk.compile(path).run({name: normal(3, 4)})["y"], expected)
    assert functions
    assert not any(MARK in str(function) for function in functions)
    assert not any(MARK in str(file) for file in tmp_path.rglob("*"))
