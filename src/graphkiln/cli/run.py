"""`graphkiln run`"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from graphkiln.cli.calls import compile_model, gather_feeds
from graphkiln.cli.containers import as_tensors
from graphkiln.cli.files import write_outputs
from graphkiln.cli.flags import Inputs, ModelName, Ref, Sizes, Threads
from graphkiln.cli.hub import open_model
from graphkiln.cli.sizes import sized_inputs
from graphkiln.cli.terminal import table
from graphkiln.errors import InputError
from graphkiln.ir.types import Array, TensorType, is_float
from graphkiln.runtime.options import Options

SHOWN = 6


def run(
    model: ModelName,
    inputs: Inputs,
    sizes: Sizes,
    ref: Ref = False,
    threads: Threads = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")
    ] = None,
) -> None:
    """Run a model once, and show its outputs."""
    if output is not None and output.suffix != ".npz":
        raise InputError(f"the outputs are saved as an .npz file, so '{output}' must end in .npz")
    source = open_model(model)
    feeds = gather_feeds(source, sized_inputs(source, sizes), inputs)
    outputs = as_tensors(compile_model(source, Options("ref" if ref else "cpu", threads), feeds).run(feeds))
    rows = ((name, TensorType(x.dtype, x.shape), _glimpse(x)) for name, x in outputs.items())
    table(["output", "type", "values"], rows)
    if output is not None:
        write_outputs(output, outputs)


def _glimpse(array: Array) -> str:
    first = np.asarray(array.flat[:SHOWN]).tolist()
    shown = [f"{value:.5g}" if is_float(array.dtype) else repr(value) for value in first]
    return " ".join(shown) + (" ..." if array.size > SHOWN else "")
