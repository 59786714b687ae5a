"""The element types that NumPy lacks. Importing them is slow, so only what compiles a model does."""

import ml_dtypes
import numpy as np

from graphkiln.ir.types import DType

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
