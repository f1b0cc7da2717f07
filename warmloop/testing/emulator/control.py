"""The emulator as a test sees it: its life, its addresses and its controls."""

import asyncio
import socket
import threading
from collections.abc import Callable
from typing import Self

from aiohttp import web

from warmloop.testing.emulator.faults import Fault, Hold, Rule, When
from warmloop.testing.emulator.script import Script
from warmloop.testing.emulator.server import Server

BASE_PATHS = {
    "anthropic": "/anthropic",
    "openai": "/openai/v1",
    "azure": "/azure/openai/v1/",
    "openrouter": "/openrouter/api/v1",
    "gemini": "/gemini",
    "openai-compatible": "/openai-compatible/v1",
}


class Emulator(Server):
    """Every vendor on one port, on loopback by default, served from a thread while the `with` block lasts.

    `speed` is emulated seconds per real second, and 0 stops the clock. `window` overrides every model's
    context window. `latency` is the real seconds before a response begins. Without `keep_bodies`, a
    finished exchange keeps its counts only. Caches are separate for each vendor and API key.
    """

    def __init__(
        self,
        script: Script = None,
        *,
        speed: float = 1.0,
        window: int | None = None,
        latency: float = 0.0,
        host: str = "127.0.0.1",
        port: int = 0,
        keep_bodies: bool = True,
    ) -> None:
        if speed < 0 or latency < 0 or (window is not None and window < 1):
            raise ValueError("speed and latency cannot be negative, and a window holds at least one token.")
        super().__init__(script, speed, window, latency, keep_bodies)
        self.host, self.port = host, port

    def __enter__(self) -> Self:
        listener = socket.create_server((self.host, self.port), backlog=1024)
        self.port = listener.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[listener], name="emulator", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        for rule in self._holds:
            rule.action.release()
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        async def listen() -> None:
            runner = web.AppRunner(self._app(), access_log=None, shutdown_timeout=0.5)
            await runner.setup()
            await web.SockSite(runner, listener, backlog=1024).start()
            await self._closing.wait()
            await runner.cleanup()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(listen())

    def _between_requests(self, action: Callable[[], None]) -> None:
        """Run on the server's thread, which alone touches the stores."""
        if threading.current_thread() is self._thread:
            action()
            return
        done = threading.Event()
        self._loop.call_soon_threadsafe(action)
        self._loop.call_soon_threadsafe(done.set)
        done.wait()

    @property
    def url(self) -> str:
        # The wildcard is an address to listen on, not one to call.
        return f"http://{'127.0.0.1' if self.host == '0.0.0.0' else self.host}:{self.port}"

    def base_url(self, vendor: str) -> str:
        """What to give that vendor's SDK. Bedrock and Vertex clients take the model maker's address."""
        if vendor not in BASE_PATHS:
            raise ValueError(f"Unknown vendor {vendor!r}. The emulator serves {', '.join(BASE_PATHS)}.")
        return self.url + BASE_PATHS[vendor]

    def env(self) -> dict[str, str]:
        """The variables that point every SDK here, with made-up keys."""
        variables = {
            "AZURE_OPENAI_ENDPOINT": f"{self.url}/azure",
            "AZURE_OPENAI_API_KEY": "emulated-azure-key",
            "GOOGLE_GEMINI_BASE_URL": self.base_url("gemini"),
            "GEMINI_API_KEY": "emulated-gemini-key",
            "GOOGLE_API_KEY": "emulated-gemini-key",
        }
        for vendor in ("anthropic", "openai", "openrouter", "openai-compatible"):
            name = vendor.upper().replace("-", "_")
            variables[f"{name}_BASE_URL"] = self.base_url(vendor)
            variables[f"{name}_API_KEY"] = f"emulated-{vendor}-key"
        return variables

    def fail(self, fault: Fault, *, times: int | None = 1, when: When = None, caches: bool = False) -> None:
        """Fail the next `times` model calls that `when` accepts, or all of them if `times` is `None`.

        With `caches`, fail calls to Gemini's `cachedContents` instead.
        """
        if times is not None and times < 0:
            raise ValueError("times cannot be negative.")
        self._faults.append(Rule(fault, when, times, caches))

    def recover(self) -> None:
        """Withdraw every fault."""
        self._faults = []

    def hold(self, when: When = None, *, after_start: bool = False, caches: bool = False) -> Hold:
        """Block the first matching request before its response begins, or after its start and some text."""
        hold = Hold(after_start)
        self._holds.append(Rule(hold, when, 1, caches))
        return hold

    def now(self) -> float:
        return self.clock.now()

    def advance(self, seconds: float) -> None:
        if seconds < 0:
            raise ValueError("The clock cannot go back.")
        self.clock.offset += seconds

    def forget(self) -> None:
        """Evict every cached prefix, as a vendor may at any time. Gemini's explicit caches stay."""
        self._between_requests(self.entries.clear)

    def forget_responses(self) -> None:
        """Lose the stored responses that `previous_response_id` refers to."""
        self._between_requests(self.responses.clear)

    def delete_caches(self) -> None:
        """Delete Gemini's explicit caches behind their owner's back."""
        for cache in self.caches:
            cache.delete()

    def token_hours(self) -> float:
        """The storage that Gemini's explicit caches have been billed for so far."""
        return sum(cache.token_hours for cache in self.caches)
