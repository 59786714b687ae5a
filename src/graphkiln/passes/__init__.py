"""From IR to better IR. The passes for every target are listed here, in order. Each target adds its own.

Constant folding, shape arithmetic and common subexpressions need no pass: the builder does them whenever
an instruction is emitted, and the driver drops dead code after each pass.
"""

from graphkiln.ir.module import Module
from graphkiln.ir.types import UINT8, DType
from graphkiln.passes import (
    attention,
    batching,
    broadcasts,
    integers,
    lookups,
    precision,
    recognise,
    siblings,
    simplify,
    weights,
)
from graphkiln.passes.driver import Pass, run_passes


def optimisations(codes: DType = UINT8) -> tuple[Pass, ...]:
    """`codes` is the type in which the target multiplies quantised activations."""
    one_sign = integers.with_codes(codes, integers.codes_of_one_sign)
    byte_gemms = integers.with_codes(codes, integers.dequantized_gemm, integers.byte_gemm)
    return (
        # This moves a cast later, past broadcasts too, so it cannot share a pass with rules that move those.
        Pass("widen", (precision.widen_halves,), repeat=False),
        # Afterwards, a value that repeats along an axis is a Broadcast or a Constant.
        Pass("simplify", (*simplify.RULES, *broadcasts.RULES, *one_sign)),
        Pass("recognise", (recognise.softmax, recognise.log_softmax, recognise.normalize, recognise.gelu)),
        # This looks for batched GEMMs, so it comes before they are folded.
        Pass("attention", (attention.fuse_attention,)),
        Pass("cache", (precision.narrow_cache,), repeat=False),
        # Afterwards, a GEMM with one rhs is a 2-D MatMul.
        Pass("batching", batching.RULES),
        Pass("integers", (*byte_gemms, integers.block_gemm)),
        # Afterwards, all weights are constants.
        Pass("dequantize", (integers.fold_dequantize,), optional=False),
        Pass("requantize", (integers.requantize,)),
        Pass("weights", (weights.fold_scale, weights.fold_shift)),
        Pass("biases", (batching.bias_before_reshape,)),
        Pass("lookups", survey=lookups.MergeLookups, repeat=False),
        Pass("siblings", survey=siblings.MergeSiblings, repeat=False),
    )


def optimize(module: Module) -> Module:
    return run_passes(module, optimisations())
