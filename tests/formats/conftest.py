import pytest


@pytest.fixture
def m(rng):
    """An empty TFLite model."""
    from tests.formats.builder import ModelBuilder  # skips the test where LiteRT is absent

    return ModelBuilder(rng)
