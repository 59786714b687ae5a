"""`graphkiln run`"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from graphkiln.cli.calls import prepare_call
from graphkiln.cli.containers import as_tensors
from graphkiln.cli.files import check_destination, write_outputs
from graphkiln.cli.flags import Build, Inputs, ModelName, SizeFlags
from graphkiln.cli.terminal import table
from graphkiln.ir.types import Array, TensorType, is_float

SHOWN = 6


def run(
    model: ModelName,
    inputs: Inputs,
    sizes: SizeFlags,
    build: Build,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")
    ] = None,
) -> None:
    """Run a model once, and show its outputs."""
    check_destination(output, ".npz")
    compiled, feeds = prepare_call(model, inputs, sizes, build)
    outputs = as_tensors(compiled.run(feeds))
    rows = ((name, TensorType(x.dtype, x.shape), _glimpse(x)) for name, x in outputs.items())
    table(["output", "type", "values"], rows)
    if output is not None:
        write_outputs(output, outputs)


def _glimpse(array: Array) -> str:
    first = np.asarray(array.flat[:SHOWN]).tolist()
    shown = [f"{value:.5g}" if is_float(array.dtype) else repr(value) for value in first]
    return " ".join(shown) + (" ..." if array.size > SHOWN else "")
