"""`graphkiln onnx`"""

from typing import Annotated

import typer

from graphkiln.cli.terminal import say
from graphkiln.frontends.onnx import operator_names


def onnx(
    _: Annotated[bool, typer.Option("--list", "-l", help="List them, which is the default.")] = False,
) -> None:
    """List the ONNX operators that graphkiln implements."""
    say("\n".join(operator_names()))
