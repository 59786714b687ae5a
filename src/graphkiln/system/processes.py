"""Starting other programs."""

import os
from collections.abc import Mapping, Sequence
from typing import NoReturn


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    os.execvpe(command[0], list(command), environment)
