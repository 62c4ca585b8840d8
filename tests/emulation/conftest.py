import pytest

from tests.emulation.machine import emulated_backends


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    with emulated_backends(tmp_path_factory.mktemp("machine")) as backend:
        yield backend
