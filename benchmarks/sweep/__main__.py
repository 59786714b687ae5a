"""Runs one stage of the sweep: `python -m benchmarks.sweep STAGE [PATTERN...]`.

Each stage imports its own libraries, so that a check needs no PyTorch.
"""

import argparse
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

# The libraries read these as they are imported. The sweep needs no network, and keeps to one core.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
os.environ.update(GRAPHKILN_VERIFY="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from benchmarks.sweep.cases import EXPORTERS, Case, cases_in
from benchmarks.sweep.stages import SECONDS, Work, chosen, run_stage


def _run(stage: str, cases: list[Case], work: Work, options: argparse.Namespace) -> None:
    run_stage(stage, chosen(stage, cases, options.patterns, options.again), work, options.seconds)


def export(options: argparse.Namespace) -> None:
    from benchmarks.sweep import exporting, timm_families, transformers_families

    libraries = {"timm": timm_families, "transformers": transformers_families}
    cases = [
        Case(options.folder, name, family, exporter)
        for exporter in EXPORTERS
        for name, library in libraries.items()
        for family in library.families()
    ]
    exporting.warm_up()
    _run(
        "export", cases, lambda case: exporting.export(case, libraries[case.library].attempts(case)), options
    )


def rewrite(options: argparse.Namespace) -> None:
    from benchmarks.sweep import rewriting

    cases = rewriting.sample(options.folder)
    _run("export", cases, rewriting.rewrite, options)


def check(options: argparse.Namespace) -> None:
    from benchmarks.sweep import checking

    cases = [case for case in cases_in(options.folder) if case.exported]
    checking.warm_up()
    _run("check", cases, checking.check, options)


def torch(options: argparse.Namespace) -> None:
    from benchmarks.sweep import compiling, timm_families, transformers_families

    libraries = {"timm": timm_families, "transformers": transformers_families}
    cases = [
        Case(options.folder, name, family, "compile")
        for name, library in libraries.items()
        for family in library.families()
    ][:: options.every]
    compiling.warm_up()
    _run("torch", cases, lambda case: compiling.check(libraries[case.library].attempts(case)), options)
    print(dict(Counter(record["verdict"] for case in cases if (record := case.record("torch")))))


def aten(options: argparse.Namespace) -> None:
    from benchmarks.sweep import torch_operators

    names = torch_operators.operators()
    cases = [Case(options.folder, "aten", name, form) for form in torch_operators.FORMS for name in names]
    torch_operators.warm_up(cases[0])
    _run("aten", cases, torch_operators.check, options)
    print(dict(Counter(record["verdict"] for case in cases if (record := case.record("aten")))))


def report(options: argparse.Namespace) -> None:
    from benchmarks.sweep import reporting

    reporting.report(options.folder, options.page)


STAGES: dict[str, Callable[[argparse.Namespace], None]] = {
    stage.__name__: stage for stage in (export, rewrite, check, report, torch, aten)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of names such as timm/resnet/dynamo")
    parser.add_argument("--folder", type=Path, default=Path("build/sweep"))
    parser.add_argument("--again", choices=["all", "failures"], help="repeat these, though they are done")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time that a case may take")
    parser.add_argument("--every", type=int, default=1, help="the stage `torch` takes one family in so many")
    parser.add_argument("--page", type=Path, help="a page whose results `report` replaces")
    arguments = parser.parse_args()
    STAGES[arguments.stage](arguments)
