"""Fixtures for pytest, which loads this module in every session. None runs unless a test asks for it."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from warmloop.agent import Agent
    from warmloop.providers.base import LLMProvider
    from warmloop.server import Server
    from warmloop.testing.emulator import Emulator

VENDOR_SETTINGS = ("ANTHROPIC_", "OPENAI_", "AZURE_OPENAI_", "OPENROUTER_", "GEMINI_", "GOOGLE_")


@pytest.fixture(scope="session")
def warmloop_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator["Server"]:
    """A Temporal server with its UI, in a temporary folder, for the whole session."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from warmloop import server

    starting = server.start(tmp_path_factory.mktemp("temporal"), server.free_port(), server.free_port())
    # On a thread, as `asyncio.run` would unset an event loop that the session's tests share.
    with ThreadPoolExecutor() as pool:
        started = pool.submit(asyncio.run, starting).result()
    yield started
    with contextlib.suppress(ProcessLookupError):
        os.kill(started.pid, signal.SIGTERM)


@pytest.fixture
def warmloop_temporal(warmloop_server: "Server", monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> "Server":
    """Points this process and its children at that server, and away from the user's own."""
    _unset(monkeypatch, ("TEMPORAL_",))
    monkeypatch.setenv("TEMPORAL_ADDRESS", warmloop_server.address)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-profiles.toml"))
    monkeypatch.setenv("WARMLOOP_HOME", str(tmp_path / "home"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1", prepend=",")
    return warmloop_server


@pytest.fixture
def warmloop_emulator(warmloop_temporal: "Server", monkeypatch: pytest.MonkeyPatch) -> Iterator["Emulator"]:
    """The emulator, as the vendor of every agent that this process serves. Set its `script`."""
    from warmloop.hosting import HostedAgent
    from warmloop.testing.emulator import Emulator

    with Emulator() as emulator:
        _unset(monkeypatch, VENDOR_SETTINGS)
        for name, value in emulator.env().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(HostedAgent, "__init__", _redirected(HostedAgent.__init__))
        yield emulator


def _unset(monkeypatch: pytest.MonkeyPatch, prefixes: tuple[str, ...]) -> None:
    for name in list(os.environ):
        if name.startswith(prefixes):
            monkeypatch.delenv(name)


def _redirected(host: Callable[..., None]) -> Callable[..., None]:
    """The environment is not enough: an agent may have a base URL, or a provider made with a real key."""
    from warmloop.errors import ConfigError
    from warmloop.providers import PROVIDERS, infer_provider, make_provider

    def redirect(self: Any, agent: "Agent", provider: "LLMProvider | None" = None) -> None:
        own, config = provider or agent.provider, agent.config
        if own and own.name not in PROVIDERS:
            raise ConfigError(
                f"Agent {agent.name} has its own provider, {type(own).__name__}, which might call a real "
                "vendor. Use the fixture warmloop_temporal, and point the provider at an Emulator yourself"
            )
        emulated = make_provider(own.name if own else config.provider or infer_provider(config.model))
        if own:
            emulated.default_ttl_seconds, emulated.default_model = own.default_ttl_seconds, own.default_model
        host(self, agent, emulated)

    return redirect
