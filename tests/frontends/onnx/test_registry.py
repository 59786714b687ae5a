import subprocess
import sys

PROGRAM = """
from graphkiln.frontends.onnx.operators import COMMON_OPERATORS, all_operators
from graphkiln.frontends.onnx.registry import OPERATORS

early = {key: list(versions) for key, versions in OPERATORS.items()}
assert ("", "Conv") in early and ("", "LSTM") not in early and early.keys() == COMMON_OPERATORS
assert ("", "LSTM") in all_operators()
assert not [key for key, versions in early.items() if versions != all_operators()[key]]
"""


def test_the_families_that_are_imported_late_add_no_version_to_a_common_operator():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
