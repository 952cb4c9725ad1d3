import pytest

from tests.quantization.ways import Way


@pytest.fixture
def way(request):
    """Set by `ways` of ways.py."""
    return Way(request.param)
