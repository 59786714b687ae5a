"""`graphkiln quantize`"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
from typer import Argument, Option

from graphkiln.cli.calls import gather_feeds
from graphkiln.cli.containers import NOTHING, as_tensors
from graphkiln.cli.flags import Inputs, ModelName, SizeFlags
from graphkiln.cli.hub import open_model
from graphkiln.cli.sizes import sized_inputs
from graphkiln.cli.terminal import progress, say, table
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.onnx import Source
from graphkiln.frontends.onnx.support import node_name
from graphkiln.ir.types import FLOAT64, STRING, Array
from graphkiln.quantizer.calibration import Samples, blaming, observe
from graphkiln.quantizer.driver import Quantizer, Scheme
from graphkiln.storage.files import replacing

LAYERS_SHOWN = 10


def quantize(
    model: ModelName,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write the new model.")],
    sizes: SizeFlags,
    files: Annotated[
        list[str] | None,
        Argument(metavar="SAMPLE", help="An .npz file with the inputs of one typical call. int8 needs some."),
    ] = None,
    scheme: Annotated[Scheme, Option(help="What to quantise, and how far.")] = "int8",
    exclude: Annotated[list[str] | None, Option(metavar="NODE", help="Leave this node in float.")] = None,
) -> None:
    """Write a model of lower precision, and report what it gains and loses."""
    if scheme == "int8" and not files:
        raise InputError("int8 needs calibration data: name .npz files, or choose --scheme int8-dynamic")
    source = open_model(model)
    path = source.data.model_path
    assert path is not None
    originals = [path, *(path.parent / location for location in source.data_locations())]
    _check_destination(output, [*originals, *map(Path, files or ())])
    specs = sized_inputs(source, sizes)
    made_up = None if files else gather_feeds(source, specs, Inputs())

    def samples(advance: Callable[[int, int], None]) -> Samples:
        """Each pass reads the files again, so there may be more of them than memory holds."""
        if made_up is not None:
            yield "the made-up inputs", made_up
        for done, file in enumerate(files or ()):
            advance(done, len(files or ()))
            with blaming(label := f"'{file}'"):
                feeds = gather_feeds(source, specs, Inputs([file]))
            yield label, feeds

    with progress("Quantising") as advance:
        quantizer = Quantizer(source, scheme, samples(advance), exclude or ())
        quantized = quantizer.model()
    if sum(len(tensor.raw_data) for tensor in quantized.graph.initializer) > onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedError("the result is over 2 GiB: call gk.quantize, and save it with external data")
    with progress("Comparing outputs") as advance:
        errors = _output_errors(source, replace(source, proto=quantized), samples(advance))
    with progress("Comparing layers") as advance:
        losses = _layer_errors(quantizer, samples(advance))
    with replacing(output) as file:
        after = file.write(quantized.SerializeToString())

    before = sum(original.stat().st_size for original in originals)
    say(f"Wrote {output}: {before / 1e6:.3g} MB became {after / 1e6:.3g} MB, or {after / before:.0%}.\n")
    table(["output", "error against fp32"], errors.items(), numeric=["error against fp32"])
    say()
    if losses:
        table(
            ["layers that lose most", "operator", "own error"], losses[:LAYERS_SHOWN], numeric=["own error"]
        )
    else:
        say("No layer of the main graph was quantised.")


def _check_destination(output: Path, protected: Iterable[Path]) -> None:
    if not output.parent.is_dir() or output.is_dir():
        raise InputError(f"cannot write '{output}': it must be a file in a folder that exists")
    if output.exists() and any(path.exists() and output.samefile(path) for path in protected):
        raise InputError(f"'{output}' is one of the files being read. Choose another name for the result")


@dataclass
class _Error:
    """The root of the squared differences, over that of the squared values, through all samples."""

    lost: float = 0.0
    whole: float = 0.0
    is_comparable: bool = True

    def add(self, actual: Array, expected: Array) -> None:
        if actual.shape != expected.shape:
            self.is_comparable = False
        elif expected.dtype == STRING:
            self.lost, self.whole = self.lost + np.sum(actual != expected), self.whole + expected.size
        else:
            is_finite = np.isfinite(expected)
            wanted = expected[is_finite].astype(FLOAT64)
            self.lost += float(np.sum((actual[is_finite].astype(FLOAT64) - wanted) ** 2))
            self.whole += float(np.sum(wanted**2))

    @property
    def relative(self) -> float:
        return float(np.sqrt(self.lost / (self.whole or 1)))

    def __str__(self) -> str:
        return f"{self.relative:.2%}" if self.is_comparable else "the shapes differ"


def _output_errors(source: Source, quantized: Source, samples: Samples) -> Mapping[str, _Error]:
    names = [output.name for output in source.proto.graph.output]
    errors: dict[str, _Error] = defaultdict(_Error)
    for results in zip(*map(observe, (source, quantized), (names, names), tee(samples))):
        expected, actual = (as_tensors(values) for _, values in results)
        for name in expected | actual:
            errors[name].add(actual.get(name, NOTHING), expected.get(name, NOTHING))
    return errors


def _layer_errors(quantizer: Quantizer, samples: Samples) -> list[tuple[str, str, _Error]]:
    """Each layer reads what it would in the float model, so it is not blamed for the ones before it."""
    source, twins = quantizer.twinned()
    names = [name for node, twin in twins for name in (node.output[0], twin)]
    errors = [_Error() for _ in twins]
    for _, tensors in observe(source, names, samples) if twins else ():
        for (node, twin), error in zip(twins, errors):
            error.add(tensors[twin], tensors[node.output[0]])
    rows = [(node_name(node), node.op_type, error) for (node, _), error in zip(twins, errors)]
    return sorted(rows, key=lambda row: row[2].relative, reverse=True)
