"""Lists the operators that can be imported."""

import onnx

from graphkiln.frontends.onnx.functions import body_opsets
from graphkiln.frontends.onnx.operators import all_operators
from graphkiln.frontends.onnx.registry import OWN_DOMAIN, Operator
from graphkiln.ir.immutable import immutable


@immutable
class CatalogueEntry:
    domain: str
    name: str
    importer: Operator | None
    """The newest one. None if ONNX's own function body is inlined instead."""


def catalogue() -> list[CatalogueEntry]:
    found: dict[tuple[str, str], Operator | None] = {
        (schema.domain, schema.name): None for schema in onnx.defs.get_all_schemas() if body_opsets(schema)
    }
    found |= {key: versions[0] for key, versions in all_operators().items() if key[0] != OWN_DOMAIN}
    return [CatalogueEntry(*key, found[key]) for key in sorted(found)]


def operator_names() -> list[str]:
    return [f"{entry.domain}.{entry.name}" if entry.domain else entry.name for entry in catalogue()]
