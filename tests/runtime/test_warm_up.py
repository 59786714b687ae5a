import subprocess
import sys

import onnx
from support import parse

PROGRAM = """
import sys, threading
import graphkiln as gk
gk.compile(sys.argv[1], threads=2)
sys.exit(sum("compile_both" in thread.name for thread in threading.enumerate()))
"""


def test_a_microkernel_is_compiled_ahead_but_not_after_the_call(tmp_path, empty_cache):
    onnx.save(parse("(float[n] x) => (y) { y = Neg(x) }"), tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "model.onnx"], check=True)
    assert any(b"microkernel_" in entry.read_bytes() for entry in empty_cache.iterdir())
