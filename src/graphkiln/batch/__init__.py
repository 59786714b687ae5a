"""Runs a model over the rows of a table. Only `Predictor` is public.

| module    | job                                                           |
|-----------|---------------------------------------------------------------|
| columns   | columns as tensors, and tensors as columns                    |
| predictor | gathers rows into calls, and finds the row that a call blames |
| parquet   | cuts a data set into pieces, and commits their results        |
| cluster   | has Ray Data do the pieces                                    |
"""

from graphkiln.errors import needs_extra

with needs_extra("batch", "running a model over a table"):
    from graphkiln.batch.predictor import Predictor

__all__ = ["Predictor"]
