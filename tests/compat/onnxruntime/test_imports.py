"""Each test has a process of its own, since the others need the real package."""

import subprocess
import sys

PRELUDE = """
import importlib.metadata, importlib.util, sys
import graphkiln.compat.onnxruntime as ours
"""

CLIENT = """
assert importlib.util.find_spec("onnxruntime")
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi import _pybind_state
assert onnxruntime is ours and InferenceSession is ours.InferenceSession
assert InvalidArgument is _pybind_state.InvalidArgument is ours.capi._pybind_state.InvalidArgument
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert importlib.util.find_spec("onnxruntime.training") is None
"""


def run(program, folder):
    (folder / "program.py").write_text(PRELUDE + program)
    done = subprocess.run([sys.executable, folder / "program.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_without_the_real_package(tmp_path):
    hide = """
import os
sys.path.remove(os.path.dirname(importlib.util.find_spec("onnxruntime").submodule_search_locations[0]))
assert importlib.util.find_spec("onnxruntime") is None
ours.install()
"""
    assert run(hide + CLIENT, tmp_path).stderr == ""


def test_after_the_real_package_was_imported(tmp_path):
    done = run("import onnxruntime\nours.install()\nours.install()" + CLIENT, tmp_path)
    assert done.stderr.count("was imported before install()") == 1


def test_the_real_tools_work_on_top_and_workers_inherit(tmp_path):
    program = """
import multiprocessing

def engine():
    import onnxruntime
    return onnxruntime.__name__

if __name__ == "__main__":
    ours.install()
    from onnxruntime import quantization
    from onnxruntime.quantization.calibrate import CalibrationMethod, onnxruntime
    assert CalibrationMethod is quantization.CalibrationMethod and onnxruntime is ours
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(engine))
"""
    assert run(program, tmp_path).stdout == "graphkiln.compat.onnxruntime\n"
