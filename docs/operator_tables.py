"""Rewrites the tables that end `operators.md`, from the importer: `python -m docs.operator_tables`."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import helper

from graphkiln.frontends.onnx.catalogue import CatalogueEntry, catalogue
from graphkiln.planner.native import NATIVE_TYPES

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest is written by `python -m docs.operator_tables`. -->\n"
SOURCE = "../src/"

NATIVE_TENSORS = {
    f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
    for dtype in NATIVE_TYPES
}


def how_it_runs(entry: CatalogueEntry) -> str:
    if entry.importer and entry.importer.host:
        return "host" if entry.importer.host == "always" else f"host, {entry.importer.host}"
    if onnx.defs.has(entry.name, entry.domain):
        schema = onnx.defs.get_schema(entry.name, domain=entry.domain)
        if any(NATIVE_TENSORS.isdisjoint(operand.types) for operand in (*schema.inputs, *schema.outputs)):
            return "host, for its types"
    return "native"


def _definition(entry: CatalogueEntry) -> str:
    if entry.importer is None:
        return "ONNX's function body"
    path = entry.importer.function.__module__.replace(".", "/") + ".py"
    return f"[{path.partition('operators/')[2]}]({SOURCE}{path})"


def _lines() -> Iterator[str]:
    entries = catalogue()
    for domain, group in itertools.groupby(entries, lambda entry: entry.domain):
        yield f"\n## {domain or 'ai.onnx'}\n\n| operator | runs | defined in |\n|---|---|---|"
        yield from (f"| {entry.name} | {how_it_runs(entry)} | {_definition(entry)} |" for entry in group)
    standard = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    missing = sorted(standard - {(entry.domain, entry.name) for entry in entries})
    yield f"\n## Missing\n\nOf the {len(standard)} operators that onnx {onnx.__version__} defines:\n"
    yield from (f"- {name} ({domain or 'ai.onnx'})" for domain, name in missing)


def current_page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page())
