"""The ONNX operators, a module for each family. Importing a module registers its operators.

A cold start would spend a twentieth of its time on families that few models have, so those wait to be needed.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Mapping

import onnx

from graphkiln.frontends.onnx.registry import OPERATORS, Operator, canonical_domain

COMMON_FAMILIES = (
    *("activations", "arithmetic", "casts", "constants", "convolution", "gathers", "matmul", "normalization"),
    *("padding", "pooling", "reductions", "shapes", "slicing"),
)


def _import(families: Iterable[str]) -> None:
    for family in families:
        importlib.import_module(f"{__name__}.{family}")


_import(COMMON_FAMILIES)
COMMON_OPERATORS = frozenset(OPERATORS)
"""No other family has a version of these."""


@functools.cache
def all_operators() -> dict[tuple[str, str], list[Operator]]:
    """By domain and name, the versions of each, from the newest."""
    _import(family.name for family in pkgutil.iter_modules(__path__))
    return OPERATORS


def find_operator(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Operator | None:
    key = domain, _ = canonical_domain(node.domain), node.op_type
    versions = (OPERATORS if key in COMMON_OPERATORS else all_operators()).get(key, [])
    return next((version for version in versions if version.since <= opsets.get(domain, 1)), None)
