import numpy as np
import pytest
from support import normal
from support.gpu import OnGpu, gpu_plan
from support.plans import kinds, launches
from targets.cpu.kernels.test_attention import spelt_out, with_boolean_mask, with_cache

from graphkiln.targets.gpu.target import Tile

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_any_number_of_queries_and_keys(precision):
    OnGpu(spelt_out(19, 35), precision).sweep(b=[1], q=[1, 67], k=[0, 1, 67])


def test_heads_of_one_element_and_heads_too_large_for_the_kernel():
    for depth, features in (1, 1), (257, 3):
        assert ("attention" in kinds(gpu_plan(spelt_out(depth, features)))) == (depth < 256)
        OnGpu(spelt_out(depth, features), atol=1e-4).sweep(b=[2], q=[3], k=[7])


def test_scores_far_apart_or_infinite():
    mask = np.zeros((1, 1, 6, 150), np.float32)
    mask[..., 0, :], mask[..., 1, :] = np.arange(150), -np.arange(150)
    mask[..., 2, :-1], mask[..., 3, :], mask[..., 4, 5] = -np.inf, -np.inf, np.nan
    mask[..., 5, :] = np.finfo(np.float32).min
    y = OnGpu(spelt_out(19, 35), atol=1e-4).at({"mask": mask}, b=1, q=6, k=150)["y"]
    assert np.isnan(y).any(axis=(0, 1, 3)).tolist() == [False, False, False, True, True, False]


def test_causal_heads_that_share_their_keys_and_a_query_that_sees_none():
    mask = np.ones((70, 67), bool)
    mask[::3] = False
    y = OnGpu(with_boolean_mask()).at({"mask": mask}, q=70, k=67)["y"]
    assert y.any(axis=(0, 1, 3)).tolist() == mask[:, 0].tolist()


@pytest.mark.parametrize("parts", [4, 16])
def test_programs_that_share_the_keys(parts, only_schedules):
    only_schedules(Tile(16, 16, 0, 4, 2), parts)
    mask = normal(1, 1, 4, 70)
    mask[..., 0, :-1], mask[..., 1, :], mask[..., 2, 40] = -np.inf, -np.inf, np.nan
    model = OnGpu(spelt_out(19, 35), atol=1e-4)
    y = model.at({"mask": mask}, b=1, q=4, k=70)["y"]
    assert np.isnan(y).any(axis=(0, 1, 3)).tolist() == [False, True, True, False]
    model.sweep(b=[1], q=[17], k=[0, 1])
    assert only_schedules.launched == {parts}


@pytest.mark.parametrize(("precision", "parts"), [("fp32", None), ("fp16", None), ("fp32", 4)])
def test_a_window_and_sinks_over_a_cache_whose_unused_end_is_nan(precision, parts, only_schedules):
    if parts:
        only_schedules(Tile(16, 16, 0, 4, 2), parts)
    model = OnGpu(with_cache(70), precision)
    for past, tokens in [(0, 1), (0, 37), (140, 1), (100, 35)]:
        total, cache = past + tokens, normal(1, 2, 150, 8)
        cache[:, :, past:] = np.nan
        lengths = {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
        y = model.at(lengths | {"keys": cache, "values": -cache}, s=tokens, c=150)["y"]
        assert np.isfinite(y).all()


@pytest.mark.parametrize(("element", "cached"), [("float", np.float32), ("float16", np.float16)])
def test_a_cache_is_read_in_the_type_that_it_has(element, cached):
    plan = gpu_plan(with_cache(70, element), "fp16")
    (attention,) = (launch for launch in launches(plan) if launch.kernel.kind == "attention")
    scattered = [launch.slots[launch.kernel.store.slot] for launch in launches(plan) if launch.checks]
    assert attention.kernel.keys.dtype == cached and attention.slots[attention.kernel.keys.slot] in scattered
