"""From IR to better IR. The pipeline is listed here, in order.

Constant folding, shape arithmetic and common subexpressions need no pass: the builder does them whenever
an instruction is emitted, and the driver drops dead code after each pass.
"""

from graphkiln.ir.module import Module
from graphkiln.passes import (
    attention,
    batching,
    broadcasts,
    lowering,
    recognise,
    siblings,
    simplify,
    weights,
    winograd,
)
from graphkiln.passes.driver import Pass, run_passes

OPTIMISATIONS = (
    # Afterwards, a value that repeats along an axis is a Broadcast or a Constant.
    Pass("simplify", (*simplify.RULES, *broadcasts.RULES)),
    Pass("recognise", (recognise.softmax, recognise.log_softmax, recognise.normalize, recognise.gelu)),
    # This looks for batched products, so it comes before they are folded.
    Pass("attention", (attention.fuse_attention,)),
    Pass("weights", (weights.fold_scale, weights.fold_shift)),
    # Afterwards, a product with one right side is a 2-D MatMul.
    Pass("batching", (batching.fold_batch, batching.slice_before_product)),
    Pass("biases", (batching.bias_before_reshape,)),
    Pass("siblings", survey=siblings.MergeSiblings, repeat=False),
)

LOWERING = (
    # Afterwards, the only composites and products left are those that have a kernel.
    Pass("decompose", (lowering.decompose, lowering.thin_product, lowering.thin_convolution), optional=False),
    Pass("winograd", (winograd.choose_tile,), repeat=False),
    Pass("split", (lowering.split_reduction,), repeat=False),
)


def optimize(module: Module) -> Module:
    return run_passes(module, OPTIMISATIONS)


def lower(module: Module) -> Module:
    """Optimise a module, and make it ready for the planner."""
    return run_passes(module, OPTIMISATIONS + LOWERING)
