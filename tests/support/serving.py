"""One model with every kind of kernel, for the tests of threads and processes."""

from support import normal, parse
from support.native import made_up_feeds

EVERY_KERNEL = parse(
    """(float[n, 8, w] x) => (total, columns, attended, running, largest, order, counted) {
        mapped = Conv<pads = [1, 1]>(x, filters)
        rows = Transpose<perm = [0, 2, 1]>(mapped)
        projected = MatMul(rows, weights)
        normalized = LayerNormalization(projected, gain)
        scores = MatMul(normalized, mapped)
        shares = Softmax(scores)
        attended = MatMul(shares, rows)
        total = ReduceSum(attended)
        columns = ReduceSum(attended, leading)
        running = CumSum(attended, one)
        largest, order = TopK(attended, few)
        counted = ScatterElements<axis = 2, reduction = "add">(running, order, largest)
    }""",
    filters=normal(24, 8, 3) / 5,
    weights=normal(24, 24),
    gain=normal(24),
    leading=[0, 1],
    one=1,
    few=[3],
)


def bits(model, n, w):
    return [array.tobytes() for array in model.run(made_up_feeds(model, n=n, w=w)).values()]
