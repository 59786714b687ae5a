"""From the command line to a compiled model, and the feeds of one call to it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.cli.containers import as_feed
from graphkiln.cli.files import read_inputs
from graphkiln.cli.flags import Build, Inputs, SizeFlags
from graphkiln.cli.hub import is_saved, open_model, open_saved
from graphkiln.cli.samples import make_up
from graphkiln.cli.sizes import find_input, sized_inputs, with_shapes
from graphkiln.cli.terminal import note, printable, progress
from graphkiln.errors import InputError
from graphkiln.frontends.onnx import Source
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import STRING
from graphkiln.quantizer.driver import Quantizer
from graphkiln.runtime.model import Model, dispatcher_of, load
from graphkiln.runtime.options import Options


def prepare_call(name: str, inputs: Inputs, sizes: SizeFlags, build: Build) -> tuple[Model, dict[str, Any]]:
    source, options = open_build(name, build)
    feeds = gather_feeds(source, sized_inputs(source, sizes), inputs)
    return load_or_compile(name, quantized(source, build, feeds), options, feeds), feeds


def load_or_compile(
    name: str, source: Source, options: Options, feeds: Mapping[str, Any] | None = None
) -> Model:
    if is_saved(name):
        return load(name, threads=options.threads, device=options.device)
    return compile_model(source, options, feeds)


def open_build(name: str, build: Build) -> tuple[Source, Options]:
    """A model, and how to compile it."""
    options = Options(build.target, build.threads, build.precision, arch=build.arch, tune=build.tune)
    if not is_saved(name):
        source = open_model(name)
    elif options != Options(threads=build.threads, tune=build.tune) or build.quantization:
        raise InputError(f"'{name}' keeps the target and precision that it was saved with")
    else:
        source, options = open_saved(name, build.threads)
    return source, replace(options, device=build.device)


def quantized(source: Source, build: Build, feeds: Mapping[str, Any]) -> Source:
    """The model as the flags ask for it."""
    if not build.quantization:
        return source
    if build.int8:
        note("Calibrating on this one call, which will do for timing. `graphkiln quantize` takes many")
    with progress("Quantising"):
        quantizer = Quantizer(source, "int8" if build.int8 else "int4", [("the inputs", feeds)], ())
        return replace(source, proto=quantizer.model())


def gather_feeds(source: Source, specs: Sequence[TensorSpec], inputs: Inputs) -> dict[str, Any]:
    """What the files hold and the flags fill in. Only where no file is given is the rest made up."""
    given = read_inputs(inputs.files or (), [spec.name for spec in specs])
    specs = with_shapes(specs, {spec.name: given[spec.name][0].shape for spec in specs if spec.name in given})
    fills = dict.fromkeys(inputs.fill0 or (), 0) | dict.fromkeys(inputs.fill1 or (), 1)
    samples = make_up(source, specs) if fills or not inputs.files else {}
    for name, fill in fills.items():
        is_text = find_input(specs, name).dtype == STRING
        given.setdefault(name, []).append(np.full_like(samples[name], str(fill) if is_text else fill))
    if made_up := [spec for spec in specs if not inputs.files and spec.name not in given]:
        given |= {spec.name: [samples[spec.name]] for spec in made_up}
        shown = (replace(spec, shape=samples[spec.name].shape) for spec in made_up)
        note(f"Made up {printable(', '.join(map(str, shown)))}")
    # A name that is not among these inputs may be one with a default. If it is not, the model will say so.
    by_name = {name: TensorSpec(name, None, None) for name in given} | {spec.name: spec for spec in specs}
    return {name: as_feed(by_name[name], tensors) for name, tensors in given.items()}


def compile_model(source: Source, options: Options, feeds: Mapping[str, Any] | None = None) -> Model:
    """Compile as `gk.compile` does, and for these feeds too if they need a variant of their own."""
    with progress("Compiling") as advance:
        model = Model(source.serialized(), replace(options, progress=advance))
        if feeds is not None:
            dispatcher_of(model).bind(feeds)
    return model
