"""`graphkiln compile`"""

import time
from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.calls import compile_model, gather_feeds, open_build, quantized
from graphkiln.cli.files import check_destination
from graphkiln.cli.flags import Build, Inputs, ModelName, SizeFlags, needless
from graphkiln.cli.sizes import fix_sizes, sized_inputs
from graphkiln.cli.terminal import printable, say
from graphkiln.errors import InputError
from graphkiln.planner.ir.printer import print_plan
from graphkiln.runtime.model import dispatcher_of
from graphkiln.targets.execution import PlanExecutable


def compile(
    model: ModelName,
    inputs: Inputs,
    sizes: SizeFlags,
    build: Build,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.kiln", help="Save the compiled model.")
    ] = None,
    plan: Annotated[
        bool, typer.Option("--plan", "--text", help="Print the kernels, and their places in memory.")
    ] = False,
    _: Annotated[bool, needless("--binary")] = False,
) -> None:
    """Compile a model, which leaves it in the cache, and can save it as one file."""
    check_destination(output, ".kiln")
    source, options = open_build(model, build)
    specs = sized_inputs(source, sizes)
    fix_sizes(source, specs)
    source = quantized(source, build, gather_feeds(source, specs, inputs) if build.int8 else {})
    start = time.perf_counter()
    compiled = compile_model(source, options) if inputs == Inputs() else None
    if compiled is None or not compiled.stats.compilations:
        compiled = compile_model(source, options, gather_feeds(source, specs, inputs))
    seconds, stats = time.perf_counter() - start, compiled.stats
    if plan:
        variant = dispatcher_of(compiled).variants.latest
        executable = variant.executable if variant else None
        if not isinstance(executable, PlanExecutable):
            raise InputError("the reference target has no plan. `graphkiln read` prints what it runs")
        say(print_plan(executable.plan) + "\n")
    say(f"Compiled in {seconds:.2f} s: {stats.native_steps} native steps, {stats.host_steps} host steps")
    if output is not None:
        compiled.save(output)
        say(f"Wrote {printable(output)}, of {output.stat().st_size / 1e6:,.1f} MB")
