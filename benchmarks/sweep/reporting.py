"""Gathers the records into one file, and into the tables of docs/sweep.md."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.sweep.cases import EXPORTERS, Record, cases_in

HEADING = "## Results\n"
FAULTS = "wrong", "crashed", "timed out", "out of memory"
LEFT_OUT = {
    "not built": "The general rules build no small network that runs in PyTorch",
    "not exported": "No exporter that was tried writes a file",
    "no reference": "ONNX Runtime cannot run the file",
    "unfit": "The outputs are random, NaN, chaotic, or hardly depend on the feeds",
}
"""Why a family has no case to check, by how far it got."""


def results_in(root: Path) -> list[Record]:
    return [
        {"library": case.library, "family": case.family, "form": case.form}
        | {stage: case.record(stage) for stage in ("export", "check")}
        for case in cases_in(root)
    ]


def report(root: Path, page: Path | None) -> None:
    """Exits with an error if any check found a fault, or none was made."""
    results = results_in(root)
    checked = [result for result in results if result["check"]]
    if not checked:
        raise SystemExit(f"{root} has no case that has been checked")
    (root / "results.json").write_text(json.dumps(results, indent=1))
    summary = [_headline(checked) + _coverage(results), _counts(results), _failures(checked)]
    print(*summary, sep="\n\n")
    if page:
        exports = [result for result in results if result["form"] in EXPORTERS]
        rewrites = [result for result in results if result["form"] not in EXPORTERS]
        parts = [page.read_text().partition(HEADING)[0] + HEADING.strip(), *summary]
        parts += ["### Optimised and quantised", _verdicts(rewrites), "### Families", _verdicts(exports)]
        parts += ["### Families that are left out", *_left_out(exports)]
        page.write_text("\n\n".join(parts) + "\n")
    if any(result["check"]["verdict"] in FAULTS for result in checked):
        raise SystemExit(1)


def _headline(checked: list[Record]) -> str:
    """A family counts only if none of its checks failed."""
    failed = {_family(result) for result in checked if result["check"]["verdict"] != "agrees"}
    graphs = {}
    for result in sorted(checked, key=lambda result: result["form"] == "torchscript"):
        if result["form"] in EXPORTERS and _family(result) not in failed:
            graphs[_family(result)] = result["export"]["fingerprint"]
    return (
        f"**{len(graphs)} families agree with ONNX Runtime**, and {len(failed)} do not. Those that export "
        "the same operators in the same\norder are one architecture, which leaves "
        f"**{len(set(graphs.values()))} distinct architectures**."
    )


def _coverage(results: list[Record]) -> str:
    """A sweep that was stopped early says so."""
    tries = Counter(_family(result) for result in results if result["form"] in EXPORTERS)
    partial = sum(count < len(EXPORTERS) for count in tries.values())
    return f"\nOf the {len(tries)} families tried, {partial} have met only one exporter." if partial else ""


def _counts(results: list[Record]) -> str:
    counts = defaultdict(Counter)
    for result in results:
        group = f"{result['library']}, {result['form']}" if result["form"] in EXPORTERS else "rewritten"
        verdict = result["check"]["verdict"] if result["check"] else "not checked"
        counts[group].update(
            ["tried", verdict if verdict in ("agrees", "refused", "wrong", "not checked") else "crashed"]
        )
    columns = "tried", "not checked", "agrees", "refused", "wrong", "crashed"
    return _table(
        ["cases", *columns], ([group, *(counts[group][c] for c in columns)] for group in sorted(counts))
    )


def _failures(checked: list[Record]) -> str:
    rows = [
        [_family(result), result["form"], result["check"]["verdict"], result["check"]["cause"]]
        for result in checked
        if result["check"]["verdict"] != "agrees"
    ]
    return _table(["family", "form", "verdict", "cause"], rows) if rows else "No case is refused."


def _verdicts(results: list[Record]) -> str:
    """A row for each family that has been checked in any form."""
    forms = sorted({result["form"] for result in results})
    cells = {(_family(result), result["form"]): _cell(result) for result in results}
    families = dict.fromkeys(_family(result) for result in results if result["check"])
    rows = ([family, *(cells.get((family, form), "not tried") for form in forms)] for family in families)
    return _table(["family", *forms], rows)


def _cell(result: Record) -> str:
    export, check = result["export"], result["check"]
    if not check:
        return "not checked" if export["verdict"] == "exported" else export["verdict"]
    notes = [check["verdict"]]
    if export.get("open") in ("batch", "nothing"):
        notes.append(f"{export['open']} open")
    if check.get("variants", 1) > 1:
        notes.append(f"{check['variants']} variants")
    if steps := check.get("host_steps"):
        notes.append(f"{steps} host step{'s' if steps > 1 else ''}")
    return ", ".join(notes)


def _left_out(exports: list[Record]) -> list[str]:
    verdicts = defaultdict(set)
    for result in exports:
        verdicts[result["library"], result["family"]].add(result["export"]["verdict"])
    groups = defaultdict(list)
    for (library, family), found in verdicts.items():
        if "exported" not in found:
            furthest = next((verdict for verdict in reversed(LEFT_OUT) if verdict in found), "not exported")
            groups[furthest, library].append(family)
    return [
        f"{reason} ({library}, {len(families)}): {', '.join(families)}."
        for verdict, reason in LEFT_OUT.items()
        for (found, library), families in groups.items()
        if found == verdict
    ]


def _family(result: Record) -> str:
    return f"{result['library']}/{result['family']}"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
