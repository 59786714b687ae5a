"""The primitives that carry all of ONNX, each with its type rule and its meaning in NumPy."""

from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Attention, Composite, LogSoftmax, Normalize, Softmax
from graphkiln.ops.control import Bind, Check, If, Loop
from graphkiln.ops.elementwise import Bitcast, Cast, Map
from graphkiln.ops.indexing import Gather, Scatter
from graphkiln.ops.leaves import Constant, Iota, Sizes, beneath_views, constant_of, scalar_of
from graphkiln.ops.matmul import Conv, MatMul
from graphkiln.ops.nesting import Trip
from graphkiln.ops.reductions import ArgSort, Cumulative, Reduce
from graphkiln.ops.views import Broadcast, Concat, Pad, Reshape, Slice, Transpose, View, Windows

__all__ = [
    "ArgSort",
    "Attention",
    "Bind",
    "Bitcast",
    "Broadcast",
    "Builder",
    "Cast",
    "Check",
    "Composite",
    "Concat",
    "Constant",
    "Conv",
    "Cumulative",
    "Gather",
    "If",
    "Iota",
    "LogSoftmax",
    "Loop",
    "Map",
    "MatMul",
    "Normalize",
    "Pad",
    "Reduce",
    "Reshape",
    "Scatter",
    "Sizes",
    "Slice",
    "Softmax",
    "Transpose",
    "Trip",
    "View",
    "Windows",
    "beneath_views",
    "constant_of",
    "scalar_of",
]
