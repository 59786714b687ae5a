"""`torch.compile(backend="graphkiln")`. `make test-torch` has PyTorch."""

import gc
import sys
import warnings
import weakref

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.runtime.artifact import Variant

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Each run of ours, as its variant and its feeds. A fallback is an error unless a test expects it."""
    seen, run = [], Variant.run
    monkeypatch.setattr(Variant, "run", lambda self, *args: seen.append((self, args[0])) or run(self, *args))
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "graphkiln")
        yield seen


def compiled(function, **options):
    return torch.compile(function, backend="graphkiln", **options)


def agrees(fast, function, *args):
    torch.testing.assert_close(fast(*args), function(*args), rtol=1e-4, atol=1e-5)


def variants(runs):
    return len({variant for variant, _ in runs})


def perceptron():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4)).eval()


def test_a_new_shape_compiles_nothing_and_no_input_is_copied(runs):
    network = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation=nn.SiLU()).eval()
    fast = compiled(network, dynamic=True)
    for shape in (2, 5, 16), (3, 9, 16), (7, 33, 16):
        agrees(fast, network, x := torch.randn(shape))
    assert (len(runs), variants(runs)) == (3, 1)
    assert [feed.ctypes.data for feed in runs[-1][1]] == [x.data_ptr()]


def test_integers_and_floats_go_in_and_out(runs):
    def function(x, count, factor):
        return x[:count].T * factor, x.shape[0] + count, x > 0, x.bfloat16()

    fast = compiled(function, dynamic=True)
    for rows, count, factor in (5, 3, 0.5), (9, 4, 0.5), (9, 4, 1.5), (6, 2, 0.5):
        agrees(fast, function, torch.randn(7, rows).T, count, factor)
    assert (len(runs), variants(runs)) == (4, 2)


def test_a_literal_tensor_is_no_mutation():
    def function(x):
        return x * torch.tensor([1.0, 2.0]) + torch.tensor(3.0).detach_()

    agrees(compiled(function), function, torch.randn(3, 2))


def test_sizes_that_a_translation_was_not_traced_for_get_another():
    network = nn.AdaptiveAvgPool2d(2)
    fast = compiled(network, dynamic=True)
    for side in 8, 12, 7:
        agrees(fast, network, torch.randn(3, 5, side, side))


CHANGES = {
    "in place": lambda network: network[0].weight.mul_(2),
    "one element through data": lambda network: network[3].weight.data[1, 2].add_(5),
    "new data": lambda network: setattr(network[0].bias, "data", torch.ones(16)),
    "a new parameter": lambda network: setattr(network[3], "bias", nn.Parameter(torch.ones(4))),
    "a buffer": lambda network: network[1].running_var.add_(1),
    "numpy": lambda network: network[0].weight.detach().numpy().fill(1),
    "a state dict": lambda network: network.load_state_dict(perceptron().state_dict()),
}


def test_a_parameter_that_changes_gives_the_new_result(runs):
    fast, x = compiled(network := perceptron()), torch.randn(3, 8)
    for change in CHANGES.values():
        before = fast(x)
        change(network)
        agrees(fast, network, x)
        assert not torch.equal(fast(x), before)
    assert len(runs) == 3 * len(CHANGES)


def test_parameters_are_packed_once_though_something_asks_for_their_address(runs):
    fast, x = compiled(network := perceptron()), torch.randn(3, 8)
    for _ in range(3):
        agrees(fast, network, x)
        network[0].weight.data_ptr()
    assert variants(runs) == len(runs[-1][1]) == 1


def test_a_parameter_that_keeps_changing_is_fed(runs):
    fast, x = compiled(network := perceptron()), torch.randn(3, 8)
    for _ in range(8):
        agrees(fast, network, x)
        network[1].running_mean.add_(1)
    assert (variants(runs), len(runs[-1][1])) == (4, 2)


def test_memory_that_numpy_can_write_is_fed():
    network, x, own = perceptron(), torch.randn(3, 8), np.ones(4, np.float32)
    network[3].bias.data, lent = torch.from_numpy(own), network[0].weight.detach().numpy()
    fast = compiled(network)
    for array in own, lent, own:
        agrees(fast, network, x)
        array += 1


def test_weights_in_a_mapped_file_are_packed_and_watched(runs, tmp_path):
    network, x = perceptron(), torch.randn(3, 8)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    network.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    fast = compiled(network)
    for _ in range(2):
        agrees(fast, network, x)
        network[0].weight.data[0, 0] += 3
    assert len(runs[0][1]) == 1 or sys.platform != "linux"


def test_instances_share_a_graph_but_not_their_weights_which_die_with_them(runs):
    networks, x = [perceptron(), perceptron()], torch.randn(3, 8)
    fast = compiled(lambda network, x: network(x))
    for network in networks * 2:
        torch.testing.assert_close(fast(network, x), network(x), rtol=1e-4, atol=1e-5)
    assert variants(runs) == 2
    last = weakref.ref(runs[-1][0])
    runs.clear()
    del network, networks
    gc.collect()
    assert last() is None


def mutating(x):
    x.add_(1)
    return x * 2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (mutating, r"aten\.add_.* at .*test_backend\.py:\d+ mutates an input"),
        (lambda x: torch.special.bessel_j0(x), r"aten\.special_bessel_j0.* at .*test_backend\.py:\d+"),
        (lambda x: (x.view_as(x * 2), x * 3), "an input's own memory"),
        (lambda x: (x.add_(1), x * 2), "mutates an input"),
        (lambda x: x.add_(1)[1:], "mutates an input"),
        (lambda x: x.cumsum(0)[::2].as_strided([2], [1]) * 2, "lies in memory"),
        (lambda x: x.cumsum(0)[1:].as_strided([2], [1], 1) * 2, "lies in memory"),
        (lambda x: x + torch.randn_like(x), "random numbers"),
        (lambda x: torch.fft.fft(x * 2), "complex"),
    ],
)
def test_what_is_left_to_pytorch_gets_one_warning(runs, function, cause):
    fast, ours, theirs = compiled(function), torch.ones(4), torch.ones(4)
    with pytest.warns(UserWarning, match=cause) as caught:
        for seed in range(3):
            torch.manual_seed(seed)
            found = fast(ours)
            torch.manual_seed(seed)
            torch.testing.assert_close((found, ours), (function(theirs), theirs))
    assert sum("graphkiln" in str(warning.message) for warning in caught) == 1 and not runs


def test_gradients_flow_through_pytorch(runs):
    fast = compiled(network := perceptron())
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        fast(torch.randn(3, 8)).sum().backward()
    assert network[0].weight.grad.any() and not runs
    with torch.inference_mode():
        agrees(fast, network, torch.randn(3, 8))
    assert runs


def test_a_bad_index_raises_what_pytorch_raises():
    fast = compiled(table := nn.Embedding(5, 3))
    with pytest.raises(IndexError):
        fast(torch.tensor([9, 1]))
    agrees(fast, table, torch.tensor([4, 1]))


def test_options():
    fast, x = (
        compiled(network := perceptron(), options={"precision": "bf16", "threads": 1}),
        torch.randn(3, 8),
    )
    assert 0 < (fast(x) - network(x)).abs().max() < 0.05
    with pytest.raises(Exception, match="only the options") as refusal:
        compiled(perceptron(), options={"epilogue_fusion": True})(x)
    assert isinstance(refusal.value.inner_exception, gk.UnsupportedError)


@pytest.mark.parametrize(
    ("side", "upper", "left", "unit"),
    [(1, True, True, False), (13, True, False, False), (64, False, True, True)],
)
def test_a_triangular_system_is_solved_without_a_look_at_the_other_triangle(runs, side, upper, left, unit):
    def function(matrix, given):
        return torch.linalg.solve_triangular(matrix, given, upper=upper, left=left, unitriangular=unit)

    matrix = torch.randn(3, side, side) / side**0.5 + 2 * torch.eye(side)
    ones = torch.ones(side, side, dtype=torch.bool)
    matrix[:, ones.tril(unit - 1) if upper else ones.triu(1 - unit)] = torch.nan
    agrees(compiled(function), function, matrix, torch.randn((side, 5) if left else (5, side)))
    assert len(runs) == 1


def test_complex_numbers_may_move_within_a_graph(runs):
    def function(x, angles, order):
        turns = torch.polar(torch.ones_like(angles), angles)[order].flip(-1).unsqueeze(1).repeat(1, 2, 1)
        turns = turns[:, :1].squeeze(1).index_select(0, order)[None].expand(2, -1, -1)[1]
        return torch.view_as_real(torch.view_as_complex(x) * turns).flatten(-2).unsqueeze(0)

    agrees(compiled(function), function, torch.randn(3, 4, 2), torch.randn(3, 4), torch.tensor([2, 0, 1]))
    assert len(runs) == 1


def test_a_graph_with_nothing_to_compute_gives_no_warning(runs):
    def function(x):
        torch.zeros(3)
        torch._dynamo.graph_break()
        return x + 1

    agrees(compiled(function), function, torch.randn(4))
    assert len(runs) == 1


def test_a_view_of_an_input_stays_one_beside_what_is_computed(runs):
    def function(x):
        return x[1:].T, x * 2, x.to(torch.float32)[0, : x.shape[0]], x + 1

    fast = compiled(function, dynamic=True)
    for x in torch.randn(3, 5), torch.randn(4, 7):
        agrees(fast, function, x)
    assert [y.data_ptr() for y in fast(x)[::2]] == [x[1].data_ptr(), x.data_ptr()]
    assert (len(runs), variants(runs)) == (3, 1)


@pytest.mark.parametrize(("scan", "axis"), [(torch.cummax, -1), (torch.cummin, 0)])
def test_running_extremes_at_any_length_with_ties_and_nan(runs, scan, axis):
    def function(x):
        return *scan(x, axis), *scan(x.nan_to_num().long(), 1), *scan(x[0, 0] * 2, 0)

    fast = compiled(function, dynamic=True)
    for shape in (2, 3), (17, 64), (33, 5):
        x = torch.randint(9, shape).float()
        x[torch.rand(shape) < 0.03] = torch.nan
        torch.testing.assert_close(fast(x), function(x), rtol=0, atol=0, equal_nan=True)
    assert (len(runs), variants(runs)) == (3, 1)


def test_a_call_that_only_pytorch_can_serve_is_not_left_to_it_in_silence(runs):
    def function(x, amount):
        return x + amount

    fast, x = compiled(function, dynamic=True), torch.randn(3)
    with pytest.warns(UserWarning, match="integer is negative") as caught:
        for amount in 5, -2, -3, 7:
            agrees(fast, function, x, amount)
    assert sum("graphkiln" in str(warning.message) for warning in caught) == 1 and len(runs) == 2


def test_a_search_at_any_length_with_ties_and_nan(runs):
    def function(ordered, values):
        return (
            torch.searchsorted(ordered, values),
            torch.searchsorted(ordered.long(), values.nan_to_num().long(), right=True, out_int32=True),
            torch.searchsorted(ordered[0], values, side="right"),
        )

    fast = compiled(function, dynamic=True)
    for length in 2, 7, 8, 9, 100:
        ordered, values = (
            torch.randint(9, (3, length)).float().sort()[0],
            torch.randint(-1, 11, (3, 40)).float(),
        )
        values[:, 0] = torch.nan
        torch.testing.assert_close(fast(ordered, values), function(ordered, values))
    assert (len(runs), variants(runs)) == (5, 1)


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros_and_a_nan_stays(runs, is_additive):
    attend, (q, k, v) = nn.functional.scaled_dot_product_attention, torch.randn(3, 2, 4, 12, 16).clone()
    mask = torch.rand(2, 1, 12, 12) < 0.7
    mask[0, 0, 3], mask[1, 0, 5], q[1, 2, 5, 0] = False, True, torch.nan
    args = q.clone(), k.clone(), v.clone(), torch.where(mask, 0.5, -torch.inf) if is_additive else mask
    found = compiled(lambda *args: attend(*args))(*args)
    torch.testing.assert_close(found, attend(*args), rtol=1e-4, atol=1e-5, equal_nan=True)
    assert not found[0, :, 3].any() and found[1, 2, 5].isnan().all()
    assert "attention" in [kernel.kind for kernel in runs[0][0].executable.plan.kernels]


def test_strides_count_in_memory_and_a_long_axis_is_not_squeezed(runs):
    def function(x):
        turned = x.cumsum(0).permute(2, 0, 1)
        return turned.as_strided([3, 4], [5, 2]) + 1, x.squeeze(1) * 2, x[:, :1].squeeze(1) * 2

    agrees(compiled(function), function, torch.randn(2, 3, 4))
    assert len(runs) == 1


def test_a_graph_of_nothing_but_views_gives_no_warning(runs):
    def function(x, parameter):
        row, rest = parameter[1], x[1:].T
        torch._dynamo.graph_break()
        return rest, rest + row, parameter[0]

    fast, x = compiled(function), torch.randn(3, 4)
    agrees(fast, function, x, parameter := nn.Parameter(torch.randn(2, 2)))
    assert fast(x, parameter)[0].data_ptr() == x[1].data_ptr() and len(runs) == 2


def test_a_graph_that_switches_gradients_on_leaves_them_on():
    def function(x):
        y = x * 2
        torch.set_grad_enabled(True)
        return y

    with pytest.warns(UserWarning, match="switches gradients"):
        compiled(function)(torch.ones(2))
    assert torch.is_grad_enabled()


def test_integers_are_promoted_and_have_common_divisors(runs):
    def function(x, y):
        return 1.5 - x, torch.rsub(x, 2, alpha=3), torch.gcd(x, y), torch.lcm(x.int(), y.int()), x.gcd(y[0])

    x, y = torch.cartesian_prod(*[torch.tensor([0, 1, -12, 18, 35, 987, 1597, -1000])] * 2).T.contiguous()
    agrees(compiled(function), function, x.clone(), y.clone())
    assert len(runs) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_of_experts_runs_as_grouped_gemms(runs, dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, experts_implementation="grouped_mm")
    network = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config).to(dtype)
    for parameter in network.parameters():
        parameter.normal_(std=0.1)
    fast, tolerance = compiled(network, dynamic=True), 1e-5 if dtype == torch.float32 else 2**-6
    for tokens in 3, 40:
        shares, chosen = torch.rand(tokens, config.num_local_experts).topk(2)
        args = torch.randn(tokens, 32).to(dtype), chosen, shares.to(dtype)
        torch.testing.assert_close(fast(*args), network(*args), rtol=tolerance, atol=tolerance)
    assert (len(runs), variants(runs)) == (2, 1)
    assert sum(buffer.kind == "packed" for buffer in set(runs[0][0].executable.plan.buffers)) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_sum_of_halves_keeps_its_type(runs, dtype):
    def function(x):
        total = x.sum(1)
        return total, total * 2, x.mean(0), x.prod(1), x.amax(0)

    agrees(compiled(function), function, torch.randint(-2, 3, (4, 3)).to(dtype))
    assert len(runs) == 1
