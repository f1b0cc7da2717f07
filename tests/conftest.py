import os

import pytest

from tests.support.processes import Workers
from tests.support.runs import unique
from warmloop import Client
from warmloop.testing import Emulator
from warmloop.testing.pytest_plugin import VENDOR_SETTINGS


@pytest.fixture(autouse=True)
def own_environment(request, monkeypatch, tmp_path):
    """No test reaches a developer's own server, data or vendor account by accident."""
    vendors = () if request.node.get_closest_marker("live") else VENDOR_SETTINGS
    for name in list(os.environ):
        if name.startswith(("TEMPORAL_", *vendors)):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-profiles.toml"))
    monkeypatch.setenv("WARMLOOP_HOME", str(tmp_path / "home"))


@pytest.fixture
def temporal(own_environment, warmloop_temporal):
    return warmloop_temporal


@pytest.fixture
async def client(temporal):
    return await Client.connect()


@pytest.fixture
def emulate(own_environment, monkeypatch):
    """Starts an emulator with these options, and points every SDK at it."""
    running = []

    def start(*arguments, **options):
        running.append(Emulator(*arguments, **options).__enter__())
        for name, value in running[-1].env().items():
            monkeypatch.setenv(name, value)
        return running[-1]

    yield start
    for emulator in running:
        emulator.__exit__()


@pytest.fixture
def emu(emulate):
    return emulate()


@pytest.fixture
def workers(temporal, tmp_path):
    with Workers(tmp_path) as pool:
        yield pool


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """Names a fresh agent for `tests.support.app`, and reads what its tools have done."""
    path = tmp_path / "ledger"
    path.touch()
    monkeypatch.setenv("LEDGER", str(path))
    monkeypatch.setenv("AGENT", unique())
    return lambda: path.read_text().splitlines()
