"""Pickles of models from the first release look for their classes here."""

from graphkiln.storage.files import Blob, ExternalData, ModelFiles

__all__ = ["Blob", "ExternalData", "ModelFiles"]
