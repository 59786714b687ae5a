"""Imports timm and transformers, with the slow parts that each would otherwise import in every child."""

import torch

# Both import torchvision, whose compiled operators on PyPI do not load beside a CPU build of torch. The
# networks use none of them, but torchvision's import needs these two to be declared.
if torch.version.cuda is None:
    for operator in "nms", "qnms":
        torch.library.define(
            f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor"
        )

import timm
import transformers
import transformers.models.llava.modeling_llava
import transformers.models.mixtral.modeling_mixtral

__all__ = ["timm", "transformers"]
