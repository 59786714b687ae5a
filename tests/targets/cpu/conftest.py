import pytest
from support.processors import EACH_ISA


@pytest.fixture(params=EACH_ISA)
def isa(request, monkeypatch):
    """Each instruction set, chosen for all that the test compiles."""
    return request.param.choose(monkeypatch)
