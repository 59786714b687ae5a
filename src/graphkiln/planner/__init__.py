"""From a module to a plan: fused kernels in the order in which they run, and a place for every tensor."""

from graphkiln.planner.plan import Plan
from graphkiln.planner.printer import print_plan
from graphkiln.planner.scheduler import make_plan

__all__ = ["Plan", "make_plan", "print_plan"]
