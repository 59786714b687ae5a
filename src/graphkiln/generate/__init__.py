"""Text generation from the folders that onnxruntime-genai's model builder writes."""

from graphkiln.generate.generator import Generator, Token

__all__ = ["Generator", "Token"]
