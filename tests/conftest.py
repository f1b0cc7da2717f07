import asyncio
import os
import signal

import pytest

from tests.support.processes import Workers
from tests.support.runs import unique
from warmloop import Client, server
from warmloop.testing import Emulator

OUTSIDE_SETTINGS = (
    "TEMPORAL_",
    "ANTHROPIC_",
    "OPENAI_",
    "AZURE_OPENAI_",
    "OPENROUTER_",
    "GEMINI_",
    "GOOGLE_",
)


@pytest.fixture(autouse=True)
def own_environment(request, monkeypatch, tmp_path):
    """No test reaches a developer's own server, data or vendor account by accident."""
    kept = OUTSIDE_SETTINGS[1:] if request.node.get_closest_marker("live") else ()
    for name in list(os.environ):
        if name.startswith(OUTSIDE_SETTINGS) and not name.startswith(kept):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-profiles.toml"))
    monkeypatch.setenv("WARMLOOP_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def dev_server(tmp_path_factory):
    """A real Temporal server with its UI, set up as the embedded one is."""
    started = asyncio.run(
        server.start(tmp_path_factory.mktemp("temporal"), server.free_port(), server.free_port())
    )
    yield started
    os.kill(started.pid, signal.SIGKILL)


@pytest.fixture
def temporal(dev_server, own_environment, monkeypatch):
    """Points this process and its children at the server."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", dev_server.address)
    return dev_server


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
