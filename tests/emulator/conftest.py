import pytest

from warmloop.testing import Emulator


@pytest.fixture
def emu():
    """Its clock moves only when a test moves it."""
    with Emulator(speed=0) as emulator:
        yield emulator
