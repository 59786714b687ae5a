import re
import statistics

from benchmarks import operators
from benchmarks.operators.case import measure
from benchmarks.operators.cases import FAMILIES
from benchmarks.timing import describe_machine, parser, print_table

SLOW = 0.9


def main() -> None:
    arguments = parser(operators.__doc__)
    arguments.add_argument(
        "patterns", nargs="*", help="families, or regular expressions for the cases' names"
    )
    options = arguments.parse_args()
    ratios: dict[str, list[float]] = {}

    def rows():
        for family in FAMILIES:
            for case in family():
                if any(p == family.__name__ or re.match(p, str(case)) for p in options.patterns or [""]):
                    ours, theirs = measure(case, options.threads, options.rounds).values()
                    ratios.setdefault(family.__name__, []).append(theirs / ours)
                    yield [f"`{case}`", f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}"]

    print(f"{describe_machine(options.threads)}. Times are in µs.\n")
    print_table(["case", "graphkiln", "ONNX Runtime", "× ONNX Runtime"], rows())
    print()
    ratios["all"] = [ratio for family in ratios.values() for ratio in family]
    print_table(
        ["family", "cases", "geometric mean", "lowest", f"under {SLOW}"],
        (
            [
                name,
                str(len(r)),
                f"{statistics.geometric_mean(r):.2f}",
                f"{min(r):.2f}",
                str(sum(x < SLOW for x in r)),
            ]
            for name, r in ratios.items()
            if r
        ),
    )


main()
