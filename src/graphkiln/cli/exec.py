"""`graphkiln exec`"""

import os
import shutil
import sys
from typing import Annotated

import typer

from graphkiln.compat.onnxruntime.imports import SITE
from graphkiln.errors import InputError
from graphkiln.system.processes import replace_process

SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}
"""All that follows the program's name is the program's own."""


def exec(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM [ARGUMENT]...",
            help="A Python script, -m MODULE, -c CODE, or a command on the PATH.",
            show_default=False,
        ),
    ],
) -> None:
    """Run a Python program, and its workers, with graphkiln in place of onnxruntime."""
    program = words[0]
    if (program.endswith(".py") and os.path.exists(program)) or shutil.which(program) is None:
        if not program.startswith("-") and not os.path.exists(program):
            raise InputError(f"{program!r} is neither a file nor a command")
        words = [sys.executable, *words]
    path = os.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))
    replace_process(words, os.environ | {"PYTHONPATH": path})
