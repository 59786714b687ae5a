"""`graphkiln read`"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from graphkiln import passes
from graphkiln.cli.calls import gather_feeds
from graphkiln.cli.files import write_text
from graphkiln.cli.flags import Inputs, ModelName, SizeFlags
from graphkiln.cli.hub import open_model
from graphkiln.cli.report.graphviz import render_graphs
from graphkiln.cli.sizes import fix_sizes, sized_inputs
from graphkiln.cli.terminal import printable, say
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.onnx import Imported, Source, import_model, read_signature
from graphkiln.ir.printer import print_module
from graphkiln.ir.shape_env import FeedsNeeded
from graphkiln.runtime.feeds import fed_inputs, to_array


def read(
    model: ModelName,
    inputs: Inputs,
    sizes: SizeFlags,
    optimize: Annotated[
        bool, typer.Option("--optimize", "-O", help="Print it as the passes leave it.")
    ] = False,
    graphviz: Annotated[
        bool, typer.Option("--graphviz/--text", "-g", help="Draw it before and after the passes, or list it.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
    ] = None,
    netron: Annotated[bool, typer.Option("--netron", hidden=True)] = False,
) -> None:
    """Print the program that a model is imported as, and what it assumes of the inputs."""
    if netron:
        raise UnsupportedError(
            "Netron opens the ONNX file itself. --graphviz draws what the compiler makes of it"
        )
    if output is not None and output.suffix.lower() in (".onnx", ".kiln", ".mxr"):
        raise InputError(f"'{output}' would hold only text. `graphkiln compile -o FILE.kiln` saves a model")
    source = open_model(model)
    fix_sizes(source, sized_inputs(source, sizes))
    imported = _import(source, inputs)
    if graphviz:
        before = {} if optimize else {"as imported": imported.module}
        text = render_graphs(before | {"after the passes": passes.optimize(imported.module)})
    else:
        listing = print_module(passes.optimize(imported.module) if optimize else imported.module)
        guards = (f"assume {guard.condition}" for guard in imported.shape_env.guards)
        text = "\n".join(map(printable, [*guards, *listing.split("\n")]))
    if output is None:
        say(text)
    else:
        write_text(output, text + "\n")


def _import(source: Source, inputs: Inputs) -> Imported:
    """The general variant, unless there is none or the user has a call in mind."""
    signature = read_signature(source.proto.graph, {})
    if inputs == Inputs():
        with suppress(FeedsNeeded):
            return import_model(source, signature.inputs)
    feeds = gather_feeds(source, signature.inputs, inputs)
    specs = fed_inputs(signature, feeds)
    return import_model(source, specs, [to_array(spec, feeds.get(spec.name)) for spec in specs])
