"""`graphkiln compile`"""

import time

from graphkiln.cli.calls import compile_model, gather_feeds
from graphkiln.cli.flags import Inputs, ModelName, Sizes
from graphkiln.cli.hub import open_model
from graphkiln.cli.sizes import fix_sizes, sized_inputs
from graphkiln.cli.terminal import say
from graphkiln.runtime.options import Options


def compile(model: ModelName, inputs: Inputs, sizes: Sizes) -> None:
    """Compile a model, which leaves its kernels in the cache."""
    source = open_model(model)
    specs = sized_inputs(source, sizes)
    fix_sizes(source, specs)
    start = time.perf_counter()
    compiled = compile_model(source, Options())
    if inputs != Inputs() or not compiled.stats.compilations:
        compiled._prepare(gather_feeds(source, specs, inputs))
    seconds, stats = time.perf_counter() - start, compiled.stats
    say(f"Compiled in {seconds:.2f} s: {stats.native_steps} native steps, {stats.host_steps} host steps")
