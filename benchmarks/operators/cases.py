"""The operators that do work on tensors, each at sizes that real models use."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operators.case import (
    Case,
    Given,
    between,
    codes,
    flags,
    floats,
    indices,
    small_codes,
    weights,
)

HIDDEN, IMAGE = (4, 128, 768), (1, 64, 112, 112)
MS, ML = "com.microsoft.", "ai.onnx.ml."


def pointwise() -> Iterator[Case]:
    anywhere = """
        Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu Gelu<approximate="tanh"> HardSigmoid
        HardSwish IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
        Softsign Tanh ThresholdedRelu Cast<to=10> Cast<to=7> com.microsoft.QuickGelu com.microsoft.FastGelu
    """
    for shape in (8, 3072), HIDDEN:
        yield from (Case(node, floats(*shape)) for node in anywhere.split())
        for node in ["Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Tan"]:
            yield Case(node, between(0.01, 0.99, *shape))
        yield Case("Acosh", between(1, 9, *shape))
        for node in [
            "Add",
            "Sub",
            "Mul",
            "Div",
            "Max",
            "Min",
            "Mean",
            "Sum",
            "Equal",
            "Less",
            "GreaterOrEqual",
        ]:
            yield Case(node, floats(*shape), floats(*shape))
        yield from (Case(node, flags(*shape), flags(*shape)) for node in ("And", "Or", "Xor"))
        yield from (Case(node, indices(999, *shape), 7) for node in ("Mod", "Div", "BitwiseAnd"))
        yield from (Case("Pow", between(0.1, 9, *shape), power) for power in (2.0, 1.7))
        yield Case("Mod<fmod=1>", floats(*shape), 0.3)
        yield Case("Not", flags(*shape))
        yield Case("Clip", floats(*shape), 0.0, 6.0)
        yield Case("Where", flags(*shape), floats(*shape), 0.0)
        yield Case(MS + "BiasGelu", floats(*shape), weights(shape[-1]))
    yield Case("Add", floats(*IMAGE), weights(64, 1, 1))
    yield Case("PRelu", floats(*IMAGE), weights(64, 1, 1))


def reductions() -> Iterator[Case]:
    for name in ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]:
        for shape, axes in (HIDDEN, [2]), (HIDDEN, [1]), (IMAGE, [2, 3]):
            yield Case(f"Reduce{name}", floats(*shape), axes)
    yield Case("ReduceProd", between(0.9, 1.1, *HIDDEN), [2])
    yield Case("ReduceLogSum", between(0.1, 1, *HIDDEN), [2])
    for node in "ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax", "LpNormalization":
        for shape, axis in ((4, 12, 128, 128), -1), ((2, 50257), -1), ((1, 21, 128, 128), 1), ((9000, 4), -1):
            yield Case(f"{node}<axis={axis}>", floats(*shape))
    for shape, axis in (HIDDEN, 1), (HIDDEN, 2), ((2, 50257), 1):
        yield Case("CumSum", floats(*shape), axis)
    for shape, k in (
        ((1, 151936), 50),
        ((1000, 2000), 5),
        ((16, 100000), 100),
        ((1, 8400), 300),
        ((512, 64), 8),
    ):
        yield Case("TopK", floats(*shape), [k], outputs=2)
    yield Case("TopK", floats(2, 32000), [32000], outputs=2)
    yield Case("TopK<axis=1>", floats(1, 80, 64, 64), [3], outputs=2)
    yield from (
        Case("Unique", indices(stop, count), outputs=3) for stop, count in ((100, 5000), (50000, 100000))
    )
    yield Case("SoftmaxCrossEntropyLoss", floats(256, 1000), indices(1000, 256))
    yield Case("NegativeLogLikelihoodLoss", floats(256, 1000), indices(1000, 256))


def normalizations() -> Iterator[Case]:
    for shape in (1, 1, 4096), HIDDEN:
        each = weights(shape[-1])
        yield Case("LayerNormalization", floats(*shape), each, each)
        yield Case("RMSNormalization", floats(*shape), each)
        yield Case(MS + "SkipLayerNormalization", floats(*shape), floats(*shape), each, each)
    for shape in IMAGE, (2, 320, 32, 32):
        each = weights(shape[1])
        yield Case("BatchNormalization", floats(*shape), each, each, each, abs(each))
        yield Case("InstanceNormalization", floats(*shape), each, each)
        yield Case("GroupNormalization<num_groups=32>", floats(*shape), each, each)
        yield Case("LRN<size=5>", floats(*shape))
        yield Case("MeanVarianceNormalization", floats(*shape))


def pools() -> Iterator[Case]:
    for node in "MaxPool", "AveragePool":
        yield Case(node + "<kernel_shape=[2,2],strides=[2,2]>", floats(*IMAGE))
        yield Case(node + "<kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1]>", floats(*IMAGE))
        yield Case(node + "<kernel_shape=[3,3],pads=[1,1,1,1]>", floats(1, 256, 35, 35))
        yield Case(node + "<kernel_shape=[5,5],pads=[2,2,2,2]>", floats(1, 256, 20, 20))
        yield Case(node + "<kernel_shape=[13,13],pads=[6,6,6,6]>", floats(1, 512, 19, 19))
        yield Case(node + "<kernel_shape=[4],strides=[4]>", floats(8, 64, 4000))
        yield Case(node + "<kernel_shape=[2,2,2],strides=[2,2,2]>", floats(1, 32, 16, 56, 56))
    yield Case("MaxPool<kernel_shape=[2,2],strides=[2,2]>", floats(*IMAGE), outputs=2)
    yield Case("LpPool<kernel_shape=[3,3],strides=[2,2]>", floats(*IMAGE))
    for node in "GlobalAveragePool", "GlobalMaxPool":
        yield from (Case(node, floats(*shape)) for shape in (IMAGE, (4, 2048, 7, 7)))


def products() -> Iterator[Case]:
    for m, k, n in (1, 1024, 4096), (128, 768, 768), (4096, 32, 8):
        yield Case("MatMul", floats(m, k), weights(k, n))
        yield Case("Gemm<transB=1>", floats(m, k), weights(n, k), weights(n))
        yield Case("MatMulInteger", codes(m, k), small_codes(k, n), np.uint8(3))
        yield Case(MS + "DynamicQuantizeMatMul", floats(m, k), small_codes(k, n), 0.01, tolerance=1e-3)
    yield Case("MatMul", floats(12, 128, 64), floats(12, 64, 128))
    yield Case("MatMul", floats(12, 1, 64), floats(12, 64, 1000))
    yield Case("MatMul", floats(5000, 3, 3), floats(5000, 3, 3))
    yield Case("MatMulInteger", codes(12, 128, 64), codes(12, 64, 128), np.uint8(3), np.uint8(9))
    yield Case('Einsum<equation="bhid,bhjd->bhij">', floats(2, 12, 128, 64), floats(2, 12, 128, 64))
    yield Case('Einsum<equation="bqc,bchw->bqhw">', floats(1, 100, 256), floats(1, 256, 64, 64))
    for m in 1, 128:
        blocks = codes(2048, 32, 16).array(), abs(weights(2048 * 32))
        for level in 0, 4:
            node = f"{MS}MatMulNBits<K=1024,N=2048,bits=4,block_size=32,accuracy_level={level}>"
            yield Case(node, floats(m, 1024), *blocks, tolerance=1e-2 if level else 1e-4)
    yield Case("Attention", *[floats(2, 12, 128, 64)] * 3)
    yield Case("Attention", floats(1, 12, 1, 64), *[floats(1, 12, 1000, 64)] * 2)
    yield Case(MS + "MultiHeadAttention<num_heads=12>", *[floats(*HIDDEN)] * 3)
    for name, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        for batch in 1, 16:
            matrices = weights(1, 256 * gates, 128), weights(1, 256 * gates, 256)
            yield Case(f"{name}<hidden_size=256>", floats(64, batch, 128), *matrices)
    for batch in 1, 16:
        matrices, scales = (small_codes(1, 128, 1024), small_codes(1, 256, 1024)), ([0.001], np.int8([0])) * 2
        node = MS + "DynamicQuantizeLSTM<hidden_size=256>"
        yield Case(node, floats(64, batch, 128), *matrices, *[None] * 5, *scales, tolerance=1e-2)


def convolutions() -> Iterator[Case]:
    for attributes, image, filters in (
        ("strides=[2,2],pads=[3,3,3,3]", (1, 3, 224, 224), (64, 3, 7, 7)),
        ("pads=[1,1,1,1]", (1, 64, 56, 56), (64, 64, 3, 3)),
        ("pads=[1,1,1,1]", (1, 32, 128, 128), (3, 32, 3, 3)),
        ("group=1", (1, 256, 28, 28), (128, 256, 1, 1)),
        ("group=144,pads=[1,1,1,1]", (1, 144, 56, 56), (144, 1, 3, 3)),
        ("group=192,pads=[3,3,3,3]", (1, 192, 28, 28), (192, 1, 7, 7)),
        ("group=32,pads=[1,1,1,1]", (1, 128, 56, 56), (128, 4, 3, 3)),
        ("dilations=[6,6],pads=[6,6,6,6]", (1, 128, 33, 33), (128, 128, 3, 3)),
        ("pads=[3,3]", (1, 128, 2000), (128, 128, 7)),
        ("group=256,pads=[15,15]", (1, 256, 500), (256, 1, 31)),
        ("pads=[1,1,1,1,1,1]", (1, 32, 16, 32, 32), (32, 32, 3, 3, 3)),
    ):
        yield Case(f"Conv<{attributes}>", floats(*image), weights(*filters), weights(filters[0]))
    for attributes, image, filters in (
        ("strides=[2,2]", (1, 128, 56, 56), (128, 64, 2, 2)),
        ("strides=[2,2],pads=[1,1,1,1]", (1, 128, 32, 32), (128, 64, 4, 4)),
        ("strides=[8],pads=[4,4]", (1, 256, 200), (256, 128, 16)),
    ):
        yield Case(f"ConvTranspose<{attributes}>", floats(*image), weights(*filters))
    yield Case("ConvInteger<pads=[1,1,1,1]>", codes(1, 64, 56, 56), small_codes(64, 64, 3, 3), np.uint8(3))
    for attributes, image, filters in (
        ("pads=[1,1,1,1]", (1, 16, 32, 32), (32, 16, 3, 3)),
        ("strides=[2,2],pads=[1,1,1,1]", (1, 3, 96, 96), (8, 3, 3, 3)),
        ("group=96,pads=[1,1,1,1]", (1, 96, 56, 56), (96, 1, 3, 3)),
        ("group=1", (1, 256, 28, 28), (128, 256, 1, 1)),
    ):
        ranges = (0.02, np.uint8(128)), (0.001, np.int8(0)), (0.02, np.uint8(128))
        operands = codes(*image), *ranges[0], small_codes(*filters), *ranges[1], *ranges[2]
        yield Case(f"QLinearConv<{attributes}>", *operands, tolerance=1e-3)
    image, offsets = floats(1, 64, 32, 32), floats(1, 18, 32, 32)
    yield Case("DeformConv<pads=[1,1,1,1]>", image, weights(64, 64, 3, 3), offsets)


def movement() -> Iterator[Case]:
    for shape, order in (IMAGE, "0,2,3,1"), ((1, 112, 112, 64), "0,3,1,2"), ((4, 128, 12, 64), "0,2,1,3"):
        yield Case(f"Transpose<perm=[{order}]>", floats(*shape))
    yield Case("Transpose", floats(1024, 1024))
    yield Case("Transpose<perm=[0,3,1,2]>", codes(1, 480, 640, 3))
    for axis in 1, 3:
        yield Case(f"Concat<axis={axis}>", floats(*IMAGE), floats(*IMAGE))
        yield Case(f"Split<axis={axis},num_outputs=2>", floats(*IMAGE), outputs=2)
        yield Case("Slice", floats(*IMAGE), [1], [999], [axis], [2])
    for mode in "constant", "reflect", "edge", "wrap":
        yield Case(f'Pad<mode="{mode}">', floats(*IMAGE), [0, 0, 3, 3, 0, 0, 3, 3])
    yield Case("Expand", floats(4, 1, 1, 128), [4, 12, 128, 128])
    yield Case("Tile", floats(4, 128, 64), [1, 2, 6])
    yield Case("Trilu", floats(4, 512, 512))
    yield Case("Reshape", floats(*HIDDEN), [0, 0, 12, 64])
    yield Case("DepthToSpace<blocksize=2>", floats(*IMAGE))
    yield Case('DepthToSpace<blocksize=4,mode="CRD">', floats(1, 48, 128, 128))
    yield Case("SpaceToDepth<blocksize=2>", floats(*IMAGE))
    yield Case("Col2Im<strides=[2,2]>", floats(1, 64 * 9, 27 * 27), [55, 55], [3, 3])
    yield Case("ReverseSequence", floats(128, 16, 256), indices(129, 16))
    yield Case("Gather", weights(30000, 384), indices(30000, 8, 128))
    yield Case("Gather<axis=2>", floats(*HIDDEN), indices(768, 300))
    yield Case("GatherElements<axis=2>", floats(12, 256, 512), indices(512, 12, 256, 256))
    yield Case("GatherND", floats(64, 64, 128), indices(64, 3000, 2))
    yield Case(
        'ScatterElements<reduction="add">', floats(1000, 64), indices(1000, 5000, 64), floats(5000, 64)
    )
    yield Case("ScatterND", floats(4096, 128), Given(np.arange(0, 4096, 8)[:, None]), floats(512, 128))
    yield Case("OneHot", indices(100, 4096), 100, [0.0, 1.0])
    yield from (Case("NonZero", flags(*shape)) for shape in ((8400,), (512, 512)))
    yield Case("Compress<axis=0>", floats(8400, 84), flags(8400))
    yield Case("RotaryEmbedding", floats(2, 12, 128, 64), floats(2, 128, 32), floats(2, 128, 32))


def sampling() -> Iterator[Case]:
    for mode in "nearest", "linear", "cubic":
        yield Case(f'Resize<mode="{mode}">', floats(1, 64, 56, 56), None, [1.0, 1, 2, 2])
        yield Case(f'Resize<mode="{mode}">', floats(1, 3, 480, 640), None, None, [1, 3, 224, 224])
        yield Case(f'GridSample<mode="{mode}">', floats(1, 32, 64, 64), between(-1.1, 1.1, 1, 64, 64, 2))
    yield Case('Resize<mode="linear",antialias=1>', floats(1, 3, 480, 640), None, None, [1, 3, 224, 224])
    yield Case('Resize<mode="linear">', floats(1, 3, 32, 64, 64), None, [1.0, 1, 2, 2, 2])
    yield Case("GridSample", floats(8, 32, 80, 80), between(-1, 1, 8, 300, 4, 2))
    yield Case("AffineGrid", floats(4, 2, 3), [4, 3, 128, 128])
    for count in 30, 300:
        yield from region_pools(count)
    for count, classes, threshold in (8400, 80, 0.99), (8400, 80, 0.9995), (3000, 1, 0.0):
        yield suppression(count, classes, threshold)


def region_pools(count: int) -> Iterator[Case]:
    corners, sides = between(0, 20, count, 2).array(), np.exp(between(1, 4.3, count, 1).array())
    regions, features = np.hstack([corners, corners + sides]), floats(1, 256, 100, 100)
    for ratio in 0, 2:
        node = f"RoiAlign<output_height=7,output_width=7,sampling_ratio={ratio}>"
        yield Case(node, features, Given(regions), indices(1, count))
    yield Case("MaxRoiPool<pooled_shape=[7,7]>", features, Given(np.pad(regions, [(0, 0), (1, 0)])))


def suppression(count: int, classes: int, threshold: float) -> Case:
    corners, sides = between(0, 500, 1, count, 2).array(), between(20, 140, 1, count, 2).array()
    boxes, scores = Given(np.concatenate([corners, corners + sides], 2)), between(0, 1, 1, classes, count)
    return Case("NonMaxSuppression", boxes, scores, [300], [0.45], [threshold])


def others() -> Iterator[Case]:
    for shape in (8, 3072), IMAGE:
        yield Case("QuantizeLinear", floats(*shape), 0.03, np.uint8(128))
        yield Case("DequantizeLinear", codes(*shape), 0.03, np.uint8(128))
        yield Case("DynamicQuantizeLinear", floats(*shape), outputs=3, tolerance=1e-3)
        half = 0.03, np.uint8(128)
        yield Case(MS + "QLinearAdd", codes(*shape), *half, codes(*shape), *half, *half, tolerance=1e-3)
        yield Case(MS + "QLinearSigmoid", codes(*shape), *half, 1 / 256, np.uint8(0), tolerance=1e-3)
    yield Case("STFT", floats(1, 48000, 1), 160, np.hanning(400), 400)
    yield Case("DFT", floats(64, 1024, 2))
    yield Case("Det", floats(1000, 3, 3))
    for rows in 1, 1000:
        table = floats(rows, 30)
        yield Case(f"{ML}Scaler<offset={[0.5] * 30},scale={[2.0] * 30}>", table)
        yield Case(f'{ML}Normalizer<norm="L2">', table)
        yield Case(f"{ML}Binarizer", table)
        yield Case(f"{ML}Imputer<imputed_value_floats={[0.5] * 30},replaced_value_float=0.0>", table)
        yield Case(f"{ML}ArrayFeatureExtractor", table, [3, 5, 20])
        yield Case(f"{ML}LinearRegressor<coefficients={[0.5] * 30}>", table)
        yield Case(f"{ML}ZipMap<classlabels_int64s=[0,1,2]>", floats(rows, 3))
        yield Case(f"{ML}OneHotEncoder<cats_int64s={list(range(40))}>", indices(40, rows, 1))
        words = [f"v{n}" for n in range(40)]
        column = Given(np.array(words, object)[indices(40, rows, 1).array()])
        listed = str(words).replace("'", '"')
        yield Case(f"{ML}OneHotEncoder<cats_strings={listed}>", column)
        yield Case(f"{ML}LabelEncoder<keys_strings={listed},values_int64s={list(range(40))}>", column)


FAMILIES = pointwise, reductions, normalizations, pools, products, convolutions, movement, sampling, others
