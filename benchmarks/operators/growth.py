"""Shows how the time grows with ten times the size, for operators whose worst case is far from the usual."""

from collections.abc import Callable, Iterator

from benchmarks.operators.case import Case, between, floats, indices, measure, weights
from benchmarks.operators.cases import region_pools, suppression
from benchmarks.timing import describe_machine, milliseconds, parser, print_table

POOL = "MaxPool<kernel_shape=[13,13],pads=[6,6,6,6]>"
GROUPS = "GroupNormalization<num_groups=32>", weights(320), weights(320)

SCALED: dict[str, Callable[[int], Case]] = {
    "TopK, the row": lambda n: Case("TopK", floats(1, 151936 * n), [50], outputs=2),
    "TopK, the rows": lambda n: Case("TopK", floats(1000 * n, 2000), [5], outputs=2),
    "TopK, k": lambda n: Case("TopK", floats(16, 100000), [100 * n], outputs=2),
    "adaptive RoiAlign, the regions": lambda n: next(region_pools(100 * n)),
    "NonMaxSuppression, the boxes": lambda n: suppression(8400 * n, 80, 0.99),
    "NonMaxSuppression, the classes": lambda n: suppression(8400, 80 * n, 0.99),
    "MaxPool of 13 × 13, the image": lambda n: Case(POOL, floats(1, 512, 19 * n, 19)),
    "Unique, the elements": lambda n: Case("Unique", indices(50000 * n, 100000 * n), outputs=3),
    "GroupNormalization, the image": lambda n: Case(GROUPS[0], floats(2, 320, 32 * n, 32), *GROUPS[1:]),
    "GridSample, the grid": lambda n: Case(
        "GridSample", floats(1, 32, 64, 64), between(-1, 1, 1, 64 * n, 64, 2)
    ),
    "linear Resize, the image": lambda n: Case(
        'Resize<mode="linear">', floats(1, 64, 56 * n, 56), None, [1.0, 1, 2, 2]
    ),
    "LogSoftmax, the row": lambda n: Case("LogSoftmax", floats(16, 5000 * n)),
}


def rows(threads: int, rounds: int) -> Iterator[list[str]]:
    for name, case in SCALED.items():
        (before, peer_before), (after, peer) = (measure(case(n), threads, rounds).values() for n in (1, 10))
        ratios = after / before, peer / peer_before, peer / after
        yield [name, milliseconds(before), milliseconds(after), *(f"{ratio:.1f}" for ratio in ratios)]


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(f"{describe_machine(options.threads)}. Times are in ms.\n")
    header = ["ten times", "before", "after", "growth", "ONNX Runtime's growth", "× ONNX Runtime after"]
    print_table(header, rows(options.threads, options.rounds))
