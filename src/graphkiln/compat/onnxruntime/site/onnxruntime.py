"""What `import onnxruntime` finds while this folder leads the path. It puts the stand-in in its place."""

from graphkiln.compat.onnxruntime import install

install()
