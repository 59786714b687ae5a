"""From IR to better IR. The pipeline is listed here, in order.

Constant folding, shape arithmetic and common subexpressions need no pass: the builder does them whenever
an instruction is emitted, and the driver drops dead code after each pass.
"""

from graphkiln.ir.module import Module
from graphkiln.passes import (
    attention,
    batching,
    broadcasts,
    integers,
    lowering,
    precision,
    recognise,
    siblings,
    simplify,
    weights,
    winograd,
)
from graphkiln.passes.driver import Pass, run_passes

OPTIMISATIONS = (
    # This moves a cast later, past broadcasts too, so it cannot share a pass with the rules that move those.
    Pass("widen", (precision.widen_halves,), repeat=False),
    # Afterwards, a value that repeats along an axis is a Broadcast or a Constant.
    Pass("simplify", (*simplify.RULES, *broadcasts.RULES, integers.unsigned_codes)),
    Pass("recognise", (recognise.softmax, recognise.log_softmax, recognise.normalize, recognise.gelu)),
    # This looks for batched products, so it comes before they are folded.
    Pass("attention", (attention.fuse_attention,)),
    # Afterwards, a product with one right side is a 2-D MatMul.
    Pass("batching", (batching.fold_batch, batching.slice_before_product)),
    Pass("integers", (integers.dequantized_product, integers.byte_product, integers.blocked_product)),
    # Afterwards, all weights are constants.
    Pass("dequantize", (integers.fold_dequantize,), optional=False),
    Pass("requantize", (integers.requantize,)),
    Pass("weights", (weights.fold_scale, weights.fold_shift)),
    Pass("biases", (batching.bias_before_reshape,)),
    Pass("siblings", survey=siblings.MergeSiblings, repeat=False),
)


def optimize(module: Module) -> Module:
    return run_passes(module, OPTIMISATIONS)


def lowerings(precision_name: str) -> tuple[Pass, ...]:
    decompositions = lowering.decompose, lowering.thin_product, lowering.thin_convolution
    rounding = Pass("bfloat16", survey=precision.bfloat16_products, repeat=False)
    return (
        # Afterwards, the only composites and products left are those that have a kernel.
        Pass("decompose", decompositions, optional=False),
        *([rounding] if precision_name == "bf16" else []),
        Pass("winograd", (winograd.choose_tile,), repeat=False),
        Pass("halves", survey=precision.half_weights(may_round=precision_name == "fp16"), repeat=False),
        Pass("split", (lowering.split_reduction,), repeat=False),
    )


def gpu_lowerings(precision_name: str) -> tuple[Pass, ...]:
    """Matrix units leave Winograd's method nothing to gain, and take both of their operands narrow."""
    decompositions = (
        lowering.decompose,
        lowering.large_heads,
        lowering.thin_product,
        lowering.thin_convolution,
    )
    dtype = precision.HALVES.get(precision_name)
    narrowing = precision.half_weights(may_round=False) if dtype is None else precision.narrow_operands(dtype)
    return (
        Pass("decompose", decompositions, optional=False),
        Pass("halves", survey=narrowing, repeat=False),
        Pass("split", (lowering.split_reduction,), repeat=False),
    )


def lower(module: Module, precision_name: str = "fp32", target: str = "cpu") -> Module:
    """Optimise a module, and make it ready for the planner."""
    return run_passes(
        module, OPTIMISATIONS + (gpu_lowerings if target == "gpu" else lowerings)(precision_name)
    )
