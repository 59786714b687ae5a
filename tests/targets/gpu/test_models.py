"""Whole models: interpreted, and compiled for both vendors. `make gpu-models` runs the long ones."""

import pytest
from support import assert_close
from support.gpu import MATRIX_INSTRUCTIONS, OnGpu, assert_on_matrix_units, compiled, gpu_plan
from support.graphs import RUNS
from support.moves import graph_of_views, random_graph
from test_models import assert_agrees, pictures, sentences, small_encoder, small_resnet
from test_shared_cases import ABSENT, FOLDERS, run_case

import graphkiln as gk
from benchmarks import zoo
from graphkiln.planner.ir.plan import HostStep
from graphkiln.targets.gpu.target import ARCHS, Tile

CASES = [folder for folder in FOLDERS if folder.parent.name in ("conv", "reduce", "gqa", "batched_gemm")]


def test_a_small_encoder(gpu):
    OnGpu(small_encoder(layers=1), "fp16").run(sentences(2, 5, vocabulary=100))


def test_a_small_resnet(gpu):
    OnGpu(small_resnet(), "fp16").run(pictures(1, 13, 10))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("make", [random_graph, graph_of_views])
def test_a_random_graph(gpu, make, seed):
    graph = make(seed)
    outputs = graph.outputs()
    model = gk.compile(graph.model(outputs), target="gpu")
    for number in range(RUNS):
        results = model.run(graph.feeds(number))
        for tensor in outputs:
            assert_close(results[tensor.name], tensor.arrays[number], 0, tensor.precision * tensor.peak)


@pytest.mark.long
def test_minilm(gpu, only_schedules):
    only_schedules(Tile(64, 128, 64, 4, 2))  # The interpreter's time goes with the number of programs.
    source, calls = zoo.model_path("minilm"), [sentences(1, 1), sentences(2, 37)]
    assert_agrees(source, calls, "gpu")
    OnGpu(source, "fp16").run(calls[-1])


@pytest.mark.long
@pytest.mark.parametrize("folder", CASES or [ABSENT], ids=lambda f: f and f"{f.parent.name}/{f.name}")
def test_a_shared_case(gpu, folder):
    assert run_case(folder, "gpu").stats.host_steps == 0


@pytest.mark.long
@pytest.mark.parametrize("arch", MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize("name", ["resnet50", "bert", "smollm2", "smollm2-int4"])
def test_a_real_model_compiles(name, arch):
    if not (zoo.FOLDER / name).exists():
        pytest.skip(f"`python -m benchmarks.zoo {name}` makes this model")
    plan = gpu_plan(zoo.model_path(name), "fp16", arch)
    assert not any(isinstance(step, HostStep) for step in plan.steps)
    assert_on_matrix_units(compiled(plan, arch, "fp16"), arch)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("arch", ARCHS)
def test_an_encoder_compiles_for_every_architecture(arch, precision):
    kernels = compiled(gpu_plan(small_encoder(1, 256, 4), precision, arch), arch, precision)
    assert {"matmul", "attention", "reduce"} <= {kernel.kind for kernel in kernels}
