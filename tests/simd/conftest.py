import pytest

from lanewise.simd import targets


@pytest.fixture(params=targets.runnable(), ids=lambda target: target.name)
def target(request):
    """Each target that this CPU runs."""
    return request.param
