"""`graphkiln time`"""

from graphkiln.cli.calls import prepare_call
from graphkiln.cli.flags import Build, Inputs, Iterations, ModelName, SizeFlags
from graphkiln.cli.report.profile import time_runs
from graphkiln.cli.terminal import say


def time(
    model: ModelName, inputs: Inputs, sizes: SizeFlags, build: Build, iterations: Iterations = None
) -> None:
    """Time whole runs of a model."""
    say(str(time_runs(*prepare_call(model, inputs, sizes, build), iterations)))
