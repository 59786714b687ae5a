"""`gk.compile` on what `torch.export` gives. `make test-torch` has PyTorch."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import graphkiln as gk

torch = pytest.importorskip("torch")
nn, Dim = torch.nn, torch.export.Dim


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def agrees(model, network, x):
    (found,) = model.run({model.inputs[0].name: x}).values()
    torch.testing.assert_close(torch.from_numpy(found), network(x).detach(), rtol=1e-4, atol=1e-5)


def test_it_is_a_model_like_any_other(tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 36, 32)).eval()
    program = torch.export.export(network, (torch.randn(2, 3, 8, 8),), dynamic_shapes=({0: Dim("batch")},))
    model = gk.compile(program)
    model.save(tmp_path / "saved.kiln")
    for each in model, gk.load(tmp_path / "saved.kiln"), pickle.loads(pickle.dumps(model)):
        for batch in 1, 5:
            agrees(each, network, torch.randn(batch, 3, 8, 8))
    assert (model.stats.compilations, model.stats.host_steps) == (1, 0)
    assert "MatMulNBits" in {node.op_type for node in gk.quantize(program, "int4").graph.node}

    x = torch.randn(1, 3, 8, 8)
    before = model.run({"input": x})
    network[0].weight.data.zero_()
    again = pickle.loads(pickle.dumps(model)).run({"input": x})
    assert [array.tobytes() for array in again.values()] == [array.tobytes() for array in before.values()]


@pytest.mark.parametrize(
    ("function", "size", "accepted", "refused"),
    [
        (lambda x: x + 1, Dim("n", min=4, max=9), [4, 9], [3, 10]),
        (lambda x: x * 2, 3 * Dim("third"), [3, 12], [7]),
        (lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1, Dim.AUTO, [2, 10], [7]),
        (lambda x: x + 1 if x.shape[0] < 8 else x - 1, Dim.AUTO, [1, 7], [8]),
        (lambda x: x + 1 if int(x.shape[0] * 0.5) == 3 else x - 1, Dim.AUTO, [6, 7], [5, 8]),
        (lambda x: x + 1 if x.shape[0] ** 0.5 < 2.5 else x - 1, Dim.AUTO, [6], [7]),
    ],
)
def test_sizes_that_would_take_another_path_are_refused(function, size, accepted, refused):
    network = Calling(function)
    model = gk.compile(torch.export.export(network, (torch.randn(6),), dynamic_shapes=({0: size},)))
    for length in accepted:
        agrees(model, network, torch.randn(length))
    for length in refused:
        with pytest.raises(gk.InputError):
            model.run({"x": torch.randn(length)})


class Unusual(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class Mutating(nn.Module):
    def forward(self, x):
        return x[0].add_(1) * 2


@pytest.mark.parametrize(("kind", "operator"), [(Unusual, "aten.special_bessel_j0"), (Mutating, "aten.add_")])
def test_a_refusal_names_the_operator_and_the_line(kind, operator):
    with pytest.raises(gk.UnsupportedError) as refusal:
        gk.compile(torch.export.export(kind(), (torch.randn(2, 2),)))
    assert operator in str(refusal.value)
    assert f"{__file__}:{kind.forward.__code__.co_firstlineno + 1}" in str(refusal.value)


def test_a_model_in_training_mode_is_refused_even_once_it_is_decomposed():
    program = torch.export.export(nn.BatchNorm1d(3), (torch.randn(2, 3),))
    for each in program, program.run_decompositions():
        with pytest.raises(gk.UnsupportedError, match="mutates"):
            gk.compile(each)


def test_the_package_does_not_import_pytorch():
    program = "import sys, graphkiln.cli, graphkiln.runtime.program; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(sys.platform == "win32", reason="its commands are for a POSIX shell")
def test_the_tutorial(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "tutorial.md").read_text()
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    python = "".join(text for kind, text in blocks if kind == "python")
    commands = "".join(text for kind, text in blocks if kind == "sh" and not text.startswith("pip"))
    subprocess.run([sys.executable, "-W", "error:graphkiln", "-c", python], cwd=tmp_path, check=True)
    script = f'graphkiln() {{ "$0" -c "from graphkiln.cli import main; main()" "$@"; }}\n{commands}'
    done = subprocess.run(
        ["sh", "-ec", script, sys.executable], cwd=tmp_path, stdout=subprocess.PIPE, check=True
    )
    assert re.search(r"\[1, 10\]( \S+){6}\n$", done.stdout.decode())
    assert (tmp_path / "report.html").exists()


def test_a_dynamic_axis_that_squeeze_would_drop_is_refused():
    class Squeezing(torch.nn.Module):
        def forward(self, x):
            return x.squeeze(0) * 2

    dynamic = ({0: torch.export.Dim.AUTO},)
    model = gk.compile(torch.export.export(Squeezing(), (torch.ones(3, 4),), dynamic_shapes=dynamic))
    assert [y.shape for y in model.run({"x": torch.ones(5, 4).numpy()}).values()] == [(5, 4)]
    with pytest.raises(gk.InputError):
        model.run({"x": torch.ones(1, 4).numpy()})


def _has_two_positive(x):
    torch._check_tensor_all((x > 0).sum() == 2)
    return x * 2


def _selects_two(x):
    torch._check(x[x > 0].shape[0] < 3)
    return x * 2


def _asserts_two(x):
    torch._assert_async((x > 0).sum() == 2, "two are positive")
    return x * 2


def _asserts_in_a_branch(x):
    return torch.cond(x[0] > 0, _asserts_two, lambda x: x + 1, (x,))


def _asserts_in_a_loop(x):
    _, y = torch.while_loop(lambda n, _: n < 2, lambda n, x: (n + 1, _selects_two(x)), (torch.tensor(0), x))
    return y


@pytest.mark.parametrize(
    "function", [_has_two_positive, _selects_two, _asserts_two, _asserts_in_a_branch, _asserts_in_a_loop]
)
def test_an_assertion_about_data_still_holds(function):
    good, network = torch.tensor([1.0, -1, 2]), Calling(function)
    program = torch.export.export(network, (good,))
    for model in gk.compile(program), gk.compile(gk.quantize(program, "int4")):
        agrees(model, network, good)
        with pytest.raises(gk.InputError, match="assertion"):
            model.run({"x": good.abs()})


def test_an_assertion_in_a_branch_that_is_not_taken_does_not_count():
    network = Calling(_asserts_in_a_branch)
    agrees(gk.compile(torch.export.export(network, (torch.tensor([1.0, -1, 2]),))), network, -torch.ones(3))


@pytest.mark.parametrize("axes", [0, (-2, 1)])
def test_an_axis_from_data_that_squeeze_would_drop_is_refused(axes):
    network, two = Calling(lambda x: (x > 0).nonzero().squeeze(axes)), torch.tensor([1.0, -1, 2])
    model = gk.compile(torch.export.export(network, (two,)))
    agrees(model, network, two)
    with pytest.raises(gk.InputError, match="squeeze was traced"):
        model.run({"x": -two})


def test_strides_of_a_tensor_with_gaps_are_refused_in_a_branch_too():
    def function(x):
        return torch.cond(x[0] > 0, lambda y: y.as_strided((2,), (1,)) * 2, lambda y: y + 1, (x[::2],))

    with pytest.raises(gk.UnsupportedError, match="lies in memory"):
        gk.compile(torch.export.export(Calling(function), (torch.ones(4),)))
