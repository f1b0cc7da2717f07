import asyncio
import logging
import sys

import pytest
import structlog

from tests.cli import apps
from warmloop import server


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    """A command that runs in this process sets up logging and the import path as if it owned them."""
    monkeypatch.delenv("WARMLOOP_CODEC", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.root, "handlers", [])
    structlog.reset_defaults()
    yield
    structlog.reset_defaults()
    for name in ("warmloop", "temporalio.activity"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def desk(temporal, emulate):
    """A server, and the emulator that plays the model for `apps`."""
    return emulate(apps.script)


@pytest.fixture
def own_server(own_environment):
    """Stops the embedded server that the test starts in its own data folder."""
    yield
    asyncio.run(server.stop())
