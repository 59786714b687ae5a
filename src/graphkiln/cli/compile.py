"""`graphkiln compile`"""

import time
from typing import Annotated

import typer

from graphkiln.cli.calls import compile_model, gather_feeds
from graphkiln.cli.flags import Inputs, ModelName, Sizes
from graphkiln.cli.hub import open_model
from graphkiln.cli.sizes import fix_sizes, sized_inputs
from graphkiln.cli.terminal import say
from graphkiln.planner.printer import print_plan
from graphkiln.runtime.options import Options
from graphkiln.targets.cpu import CpuExecutable


def compile(
    model: ModelName,
    inputs: Inputs,
    sizes: Sizes,
    plan: Annotated[
        bool, typer.Option("--plan", help="Print the kernels, and their places in memory.")
    ] = False,
) -> None:
    """Compile a model, which leaves it in the cache."""
    source = open_model(model)
    specs = sized_inputs(source, sizes)
    fix_sizes(source, specs)
    start = time.perf_counter()
    compiled = compile_model(source, Options()) if inputs == Inputs() else None
    if compiled is None or not compiled.stats.compilations:
        compiled = compile_model(source, Options(), gather_feeds(source, specs, inputs))
    seconds, stats = time.perf_counter() - start, compiled.stats
    if plan:
        executable = compiled._variants[0].executable
        assert isinstance(executable, CpuExecutable)
        say(print_plan(executable.plan) + "\n")
    say(f"Compiled in {seconds:.2f} s: {stats.native_steps} native steps, {stats.host_steps} host steps")
