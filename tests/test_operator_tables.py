import re

from onnxruntime.capi._pybind_state import get_all_opkernel_def

from docs.operator_tables import PAGE, current_page
from graphkiln.frontends.onnx.catalogue import catalogue


def test_the_page_of_operators_is_up_to_date():
    assert PAGE.read_text() == current_page(), "run `python -m docs.operator_tables`"


def test_each_cpu_operator_of_onnx_runtime_is_imported_or_listed_with_a_reason():
    kernels = (kernel for kernel in get_all_opkernel_def() if kernel.provider == "CPUExecutionProvider")
    missing = {(kernel.domain, kernel.op_name) for kernel in kernels}
    missing -= {(entry.domain, entry.name) for entry in catalogue()}
    section = PAGE.read_text().partition("\n## ONNX Runtime's operators\n")[2].partition("\n#")[0]
    listed = re.findall(r"(?m)^\| `([\w.]+)\.(\w+)` \| \w.+ \|$", section)
    assert sorted(missing) == sorted(listed)
    assert len(listed) <= 12
