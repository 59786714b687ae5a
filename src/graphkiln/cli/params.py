"""`graphkiln params`"""

from graphkiln.cli.flags import ModelName, SizeFlags
from graphkiln.cli.hub import open_model
from graphkiln.cli.sizes import fix_sizes, sized_inputs
from graphkiln.cli.terminal import printable, say
from graphkiln.runtime.program import Program


def params(model: ModelName, sizes: SizeFlags) -> None:
    """List a model's inputs and outputs, with their types and shapes."""
    source = open_model(model)
    fix_sizes(source, sized_inputs(source, sizes))
    program = Program(source.serialized())
    for role, specs in (("input ", program.inputs), ("output", program.outputs)):
        for spec in specs:
            say(f"{role} {printable(spec)}")
