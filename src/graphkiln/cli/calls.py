"""From the command line to a compiled model, and the feeds of one call to it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphkiln.cli.files import read_inputs
from graphkiln.cli.flags import Inputs
from graphkiln.cli.samples import make_up
from graphkiln.cli.sizes import find_input, with_shapes
from graphkiln.cli.terminal import note, printable, progress
from graphkiln.importer import Source
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import STRING, Array
from graphkiln.runtime.model import Model
from graphkiln.runtime.options import Options


def gather_feeds(source: Source, specs: Sequence[TensorSpec], inputs: Inputs) -> dict[str, Array]:
    """What the files hold and the flags fill in. Only where no file is given is the rest made up."""
    feeds = read_inputs(inputs.files or (), [spec.name for spec in specs])
    specs = with_shapes(specs, {spec.name: feeds[spec.name].shape for spec in specs if spec.name in feeds})
    fills = dict.fromkeys(inputs.fill0 or (), 0) | dict.fromkeys(inputs.fill1 or (), 1)
    if inputs.files and not fills:
        return feeds
    samples = make_up(source, specs)
    for name, fill in fills.items():
        dtype = find_input(specs, name).dtype
        feeds[name] = np.full_like(samples[name], str(fill) if dtype == STRING else fill)
    if inputs.files:
        return feeds
    if made_up := [TensorSpec(name, x.dtype, x.shape) for name, x in samples.items() if name not in fills]:
        note(f"Made up {printable(', '.join(map(str, made_up)))}")
    return samples | feeds


def compile_model(source: Source, options: Options, feeds: Mapping[str, Array] | None = None) -> Model:
    """Compile as `gk.compile` does, and for these feeds too if they need a variant of their own."""
    with progress("Compiling") as advance:
        model = Model(source.serialized(), replace(options, progress=advance))
        if feeds is not None:
            model._prepare(feeds)
    return model
