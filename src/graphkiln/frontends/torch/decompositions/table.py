"""Decompositions by the names of their operators, since a library may not have registered its own yet."""

from collections.abc import Callable
from typing import Any

Decomposition = Callable[..., Any]
"""It gives `NotImplemented` for a call that is better left to the exporter."""

DECOMPOSITIONS: dict[str, Decomposition] = {}
MISTRANSLATED = {
    *("aten.logaddexp.default", "aten.logaddexp2.default", "aten.logcumsumexp.default"),
    *("aten.log_sigmoid.default", "aten.special_expm1.default", "aten.special_erfc.default"),
    *("aten.allclose.default", "aten.heaviside.default", "aten.cross_entropy_loss.default"),
}
"""The exporter's formulas overflow, cancel or lack a term. PyTorch's own decompositions serve, if any."""


def decomposes(*operators: str) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(operators, decomposition))
        return decomposition

    return register
