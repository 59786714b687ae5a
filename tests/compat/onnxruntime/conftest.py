import onnxruntime
import pytest

from graphkiln.compat import onnxruntime as stand_in


@pytest.fixture(params=[onnxruntime, stand_in], ids=["real", "stand-in"])
def ort(request):
    """A test that takes this runs on the real package too, which shows that it expects the right thing."""
    return request.param
