"""What running a plan is like on any target: host steps, overflows and results.

Each target has its own loop over the steps, since one is native code and the other a driver's queue.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.types import Array
from graphkiln.planner.ir.plan import Buffer, HostStep, Launch, Plan
from graphkiln.targets.step_times import StepTime


class PlanExecutable(ABC):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.native_steps = sum(isinstance(step, Launch) for step in plan.steps)
        self.host_steps = sum(isinstance(step, HostStep) for step in plan.steps)

    @abstractmethod
    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[StepTime]:
        """Run once, and say how long each step took."""


def for_kernels(x: Array) -> Array:
    """The result of a host step, as kernels can read it."""
    return x if x.flags.carray else np.require(x, requirements=["C", "A"])


def overflow_error() -> InputError:
    return InputError("with these feeds, a size is too large for 64 bits")


def handed_over(plan: Plan, donated: Collection[int]) -> set[Buffer]:
    """The outputs whose own memory goes to the caller. `donated` numbers those that overwrite an input."""
    return {buffer for n, (buffer, _) in enumerate(plan.outputs) if buffer.kind == "output" or n in donated}


def owned(result: Array) -> Array:
    """A result must not be a view of the weights, or of an input."""
    return result if result.flags.owndata else result.copy()
