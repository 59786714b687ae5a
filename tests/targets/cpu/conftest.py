import pytest

from graphkiln.targets.cpu.target import available_isas


@pytest.fixture(params=available_isas().values(), ids=lambda isa: isa.name)
def isa(request, monkeypatch):
    """Each instruction set that this processor can run, chosen for all that the test compiles."""
    monkeypatch.setenv("GRAPHKILN_ISA", request.param.name)
    return request.param
