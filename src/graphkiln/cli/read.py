"""`graphkiln read`"""

from contextlib import suppress
from typing import Annotated

import typer

from graphkiln import passes
from graphkiln.cli.calls import gather_feeds
from graphkiln.cli.flags import Inputs, ModelName, Sizes
from graphkiln.cli.hub import open_model
from graphkiln.cli.sizes import fix_sizes, sized_inputs
from graphkiln.cli.terminal import printable, say
from graphkiln.importer import Imported, Source, import_model, read_signature
from graphkiln.ir.facts import FeedsNeeded
from graphkiln.ir.printer import print_module
from graphkiln.runtime.feeds import fed_inputs, to_array


def read(
    model: ModelName,
    inputs: Inputs,
    sizes: Sizes,
    optimize: Annotated[bool, typer.Option("--optimize", help="Print it as the passes leave it.")] = False,
) -> None:
    """Print the program that a model is imported as, and what it assumes of the inputs."""
    source = open_model(model)
    fix_sizes(source, sized_inputs(source, sizes))
    imported = _import(source, inputs)
    for guard in imported.facts.guards:
        say(f"assume {printable(guard.condition)}")
    say(print_module(passes.optimize(imported.module) if optimize else imported.module))


def _import(source: Source, inputs: Inputs) -> Imported:
    """The general variant, unless there is none or the user has a call in mind."""
    signature = read_signature(source.proto.graph, {})
    if inputs == Inputs():
        with suppress(FeedsNeeded):
            return import_model(source, signature.inputs)
    feeds = gather_feeds(source, signature.inputs, inputs)
    specs = fed_inputs(signature, feeds)
    return import_model(source, specs, [to_array(spec, feeds.get(spec.name)) for spec in specs])
