import math

import pytest


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """Each kernel takes seconds to compile, so only test_fused.py probes with them."""
    monkeypatch.setattr("longlag.flow.layer.fused.MIN_LENGTH", math.inf)
