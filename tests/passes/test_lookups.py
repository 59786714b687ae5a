import numpy as np
from support import parse

import graphkiln as gk


def encoder(name, keys):
    listed = ", ".join(f'"{key}"' for key in keys)
    return f"ai.onnx.ml.LabelEncoder<keys_strings = [{listed}], values_int64s = [10, 20]>({name})"


def test_inputs_of_any_shapes_are_looked_up_in_one_step_each_among_its_own_keys():
    nodes = f"p = {encoder('x', 'ab')} q = {encoder('z', 'bc')} r = {encoder('x', 'ca')}"
    model = gk.compile(parse(f"(string[n, 2] x, string[m] z) => (p, q, r) {{ {nodes} }}"))
    for words in ["c", "a", "b"], ["b", "b", "a"], []:
        found = model.run({"x": np.array([["a", "b"], ["c", "a"]], object), "z": np.array(words, object)})
        assert found["p"].tolist() == [[10, 20], [-1, 10]]
        assert found["q"].tolist() == [{"b": 10, "c": 20}.get(word, -1) for word in words]
        assert found["r"].tolist() == [[20, -1], [10, 20]]
    assert model.stats.host_steps == 1


def test_a_lookup_of_a_computed_string_waits_for_it():
    nodes = f"p = {encoder('x', 'ab')} twice = StringConcat(x, x) q = {encoder('twice', ['bb', 'aa'])}"
    found = gk.compile(parse(f"(string[n] x) => (p, q) {{ {nodes} }}")).run({"x": np.array(["a"], object)})
    assert (found["p"].tolist(), found["q"].tolist()) == ([10], [20])
