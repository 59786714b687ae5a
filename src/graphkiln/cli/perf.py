"""`graphkiln perf`"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import llvmlite.binding as llvm
import numpy as np
from typer import Option

from graphkiln.cli.calls import prepare_call
from graphkiln.cli.files import check_destination, write_text
from graphkiln.cli.flags import Build, Inputs, Iterations, ModelName, SizeFlags
from graphkiln.cli.report.ceilings import measure_ceilings
from graphkiln.cli.report.page import render_page
from graphkiln.cli.report.profile import Group, Profile, name_nodes, profile_model
from graphkiln.cli.report.trace import render_trace
from graphkiln.cli.terminal import note, progress, say, table
from graphkiln.errors import InputError
from graphkiln.ir.types import show
from graphkiln.runtime.model import dispatcher_of
from graphkiln.runtime.options import Options
from graphkiln.targets.cpu.backend import CpuBackend
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.tools.trace import MAX_SPANS
from graphkiln.targets.gpu.runtime.device import open_device

NODES_SHOWN = 3


def perf(
    model: ModelName,
    inputs: Inputs,
    sizes: SizeFlags,
    build: Build,
    iterations: Iterations = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with charts.")] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE.json", help="Write each thread's timeline, for Perfetto.")
    ] = None,
) -> None:
    """Time a model, and each kernel in it."""
    check_destination(html, ".html")
    check_destination(trace, ".json")
    compiled, feeds = prepare_call(model, inputs, sizes, build)
    options, backend = dispatcher_of(compiled).options, dispatcher_of(compiled).backend
    if not backend.generates_code:
        raise InputError("the reference target has no kernels. `graphkiln time` times its runs")
    if trace and not isinstance(backend, CpuBackend):
        raise InputError("--trace shows the threads of a CPU, so not those of a GPU")
    profile = profile_model(compiled, feeds, iterations)
    if as_json:
        say(json.dumps(_for_programs(profile), indent=2))
    else:
        _show(profile)
    if trace:
        write_text(trace, render_trace(profile, model))
        if not profile.trace.is_complete:
            note(f"The trace holds only the first {MAX_SPANS:,} events of the run")
    if html:
        with progress("Measuring the machine"):
            ceilings = measure_ceilings(profile, options)
        write_text(html, render_page(profile, ceilings, model, _facts(feeds, options)))


def _machine(options: Options) -> str:
    if options.target == "gpu":
        driver = open_device(options.device or 0).driver
        return f"{driver.name}, {driver.arch}"
    threads = f"{options.thread_count} thread" + "s" * (options.thread_count > 1)
    return f"{llvm.get_host_cpu_name()}, {host_target().isa.name}, {threads}"


def _facts(feeds: Mapping[str, Any], options: Options) -> list[str]:
    shapes = [name + (show(x.shape) if isinstance(x, np.ndarray) else "") for name, x in feeds.items()]
    machine = f"{_machine(options)}, {options.precision}"
    return [machine, *shapes[:4], *([f"and {len(shapes) - 4} more inputs"] if shapes[4:] else [])]


def _for_programs(profile: Profile) -> dict[str, Any]:
    def measures(group: Group) -> dict[str, float]:
        rates = {"gflop_per_s": group.gflop_per_s, "gb_per_s": group.gb_per_s}
        return {"ms": 1000 * group.seconds, "share": group.share, **rates}

    return {
        "steps": [
            {
                "kind": step.kind,
                "detail": step.detail,
                **measures(group),
                "nodes": [{"op_type": str(node.op_type), "name": str(node.name)} for node in step.origins],
            }
            for step, group in zip(profile.steps, profile.singles)
        ],
        "kinds": [
            {"kind": group.steps[0].kind, "steps": len(group.steps), **measures(group)}
            for group in profile.kinds
        ],
        "iterations": len(profile.runs.seconds),
        "runs_per_s": profile.runs.rate,
        "ms": profile.runs.milliseconds,
        "arena_bytes": profile.arena_bytes,
    }


def _show(profile: Profile) -> None:
    def cells(group: Group) -> tuple[str, ...]:
        return f"{1000 * group.seconds:.3f}", f"{group.share:.1%}", group.rate, group.steps[0].kind

    measures = ["ms", "share", "rate"]
    steps = (
        (*cells(group), step.detail, name_nodes(step.origins, NODES_SHOWN))
        for step, group in zip(profile.steps, profile.singles)
    )
    table([*measures, "kind", "detail", "nodes"], steps, numeric=measures)
    say()
    kinds = ((*cells(group), len(group.steps)) for group in profile.kinds)
    table([*measures, "kind", "steps"], kinds, numeric=[*measures, "steps"])
    say(f"\nThe arena takes {profile.arena_bytes / 1e6:.1f} MB\n{profile.runs}")
