"""Fixtures for the frameworks that run on the stand-ins."""

import pytest
from support import BUILD, require


@pytest.fixture
def python():
    """The interpreter whose PyTorch runs on the simulator."""
    require((BUILD / "frameworks/assembled").exists(), "needs `make frameworks`")
    return BUILD / "frameworks/bin/python"


@pytest.fixture(params=["isolated", "overlap"])
def mode(request):
    return request.param
