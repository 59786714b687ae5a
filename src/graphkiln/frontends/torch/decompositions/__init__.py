"""Spells operators that PyTorch's exporter lacks, or gets wrong, in those that it gets right."""

from graphkiln.frontends.torch.decompositions import algebra, formulas, layers, tensors
from graphkiln.frontends.torch.decompositions.table import DECOMPOSITIONS, MISTRANSLATED

__all__ = ["DECOMPOSITIONS", "MISTRANSLATED", "algebra", "formulas", "layers", "tensors"]
