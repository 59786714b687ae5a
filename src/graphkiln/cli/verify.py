"""`graphkiln verify`"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import onnx
import typer

from graphkiln.cli.calls import compile_model, gather_feeds, open_build, quantized
from graphkiln.cli.compare import Tolerance, largest_error
from graphkiln.cli.containers import NOTHING, as_tensors
from graphkiln.cli.flags import Build, Inputs, ModelName, SizeFlags, needless
from graphkiln.cli.sizes import sized_inputs
from graphkiln.cli.terminal import note, printable, say, table
from graphkiln.frontends.onnx import Source
from graphkiln.frontends.onnx.order import in_order, names_read
from graphkiln.frontends.onnx.support import node_name
from graphkiln.ir.types import Array
from graphkiln.runtime.options import Options

MISMATCH = 1
ROUNDED_RMS = 5e-3
"""Rounding leaves a few elements far off, so a lower precision is judged by all of them together."""


def verify(
    model: ModelName,
    inputs: Inputs,
    sizes: SizeFlags,
    build: Build,
    rtol: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="X", help="The relative tolerance.", show_default="1e-3; 2e-2 below 32 bits"
        ),
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="X", help="The absolute tolerance.", show_default="rtol times the median magnitude"
        ),
    ] = None,
    rms_tol: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="X",
            help="Judge a tensor by its root-mean-square error, over its largest magnitude.",
            show_default="5e-3 with a flag that lowers the precision",
        ),
    ] = None,
    _: Annotated[bool, needless("--bisect", "--per-instruction", "-i")] = False,
) -> None:
    """Compare native code with the NumPy reference, and name the first node at which they differ."""
    source, options = open_build(model, build)
    options, feeds = replace(options, seed=0), gather_feeds(source, sized_inputs(source, sizes), inputs)
    source = quantized(source, build, feeds)
    if (options.precision != "fp32" or build.quantization) and (rtol, atol, rms_tol) == (None, None, None):
        rms_tol = ROUNDED_RMS
    results, tolerance = _run_both(source, options, feeds), Tolerance(rtol, atol, rms_tol)
    mismatches = _mismatches(results, tolerance)
    rows = (
        (name, f"{largest_error(*pair):.2g}", mismatches.get(name, "agrees"))
        for name, pair in results.items()
    )
    table(["output", "largest error", "verdict"], rows, numeric=["largest error"])
    if not mismatches:
        return

    # The model is right up to the first `good` nodes, and wrong once it has the first `bad`.
    nodes = in_order(source.proto.graph.node)
    good, bad, options = 0, len(nodes), replace(options, throwaway=True)
    while bad - good > 1:
        note(f"Looking among nodes {good + 1} to {bad}")
        middle = (good + bad) // 2
        if found := _mismatches(_run_both(_prefix(source, nodes, middle), options, feeds), tolerance):
            bad, mismatches = middle, found
        else:
            good = middle
    for node in nodes[good:bad]:
        say(f"The first node that differs is {node.op_type} {node_name(node)!r} ({bad} of {len(nodes)}).")
        for name, mismatch in mismatches.items():
            say(f"  {printable(f'{name}: {mismatch}')}")
    raise typer.Exit(MISMATCH)


def _run_both(source: Source, options: Options, feeds: Mapping[str, Any]) -> dict[str, tuple[Array, Array]]:
    """For each output, the target's result and the reference's."""
    actual, expected = (
        as_tensors(compile_model(source, each, feeds).run(feeds))
        for each in (options, replace(options, target="ref", precision="fp32", arch=None))
    )
    return {name: (actual.get(name, NOTHING), expected.get(name, NOTHING)) for name in expected | actual}


def _mismatches(results: Mapping[str, tuple[Array, Array]], tolerance: Tolerance) -> dict[str, str]:
    return {name: mismatch for name, pair in results.items() if (mismatch := tolerance.mismatch(*pair))}


def _prefix(source: Source, nodes: Sequence[onnx.NodeProto], count: int) -> Source:
    """The model cut short. Its outputs are only what the rest would read, so all else is fused as before."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source.proto)
    graph = proto.graph
    needed = {output.name for output in graph.output}.union(*map(names_read, nodes[count:]))
    del graph.node[:], graph.output[:]
    graph.node.extend(nodes[:count])
    graph.output.extend(
        onnx.ValueInfoProto(name=name) for node in graph.node for name in node.output if name in needed
    )
    return replace(source, proto=proto)
