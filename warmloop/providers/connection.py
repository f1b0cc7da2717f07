"""Keys, URLs and SDK clients: everything that stays on the worker."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, Generic, TypeVar

import httpx2

from warmloop.errors import ConfigError
from warmloop.providers.wire import Json, loads, server_events

Client = TypeVar("Client")

NO_KEY = "unused"
"""The SDKs insist on a key, also for a server that takes none."""


def setting(given: str | None, *variables: str) -> str:
    """The argument, or else the first of these variables that is set."""
    values = (given or "", *(os.environ.get(variable, "") for variable in variables))
    return next((value.strip() for value in values if value.strip()), "")


def find_key(given: str | None, *variables: str, required: bool = True) -> str:
    key = setting(given, *variables)
    if required and not key:
        raise ConfigError(f"No API key was found. Set {' or '.join(variables)}, or pass api_key")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"The API key ({variables[0]}) holds a character that no header can carry")
    return key


def find_url(given: str | None, variable: str, default: str | None = None) -> str:
    url = setting(given, variable) or default
    if url is None:
        raise ConfigError(f"No base URL was found. Set {variable}, or pass base_url")
    if url and not re.fullmatch(r"https?://[^/\s]\S*", url):
        raise ConfigError(f"The base URL ({variable}) must start with http:// or https:// and name a host")
    return url


def check_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (headers or {}).items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
            raise ConfigError(f"The header {name!r} holds a character that no header can carry")
    return {name: value.strip() for name, value in (headers or {}).items()}


def check_supplied(is_async: bool, *other_arguments: object) -> None:
    if not is_async:
        raise ConfigError("client must be the vendor SDK's async client")
    if any(other_arguments):
        raise ConfigError("With client, set the key, the base URL and the headers on that client")


class Clients(Generic[Client]):
    """An SDK client for each event loop, since connections belong to the loop that opened them."""

    def __init__(self, make: Callable[[], Client], http: Callable[[Client], Any]) -> None:
        self._make = make
        self._http = http
        self.first = make()
        self._spare = [self.first]
        self._by_loop: dict[asyncio.AbstractEventLoop, Client] = {}

    def get(self) -> Client:
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            alive = {other: client for other, client in self._by_loop.items() if not other.is_closed()}
            self._by_loop = alive | {loop: self._spare.pop() if self._spare else self._make()}
        return self._by_loop[loop]

    def all(self) -> list[Client]:
        return [self.first, *self._by_loop.values()]

    async def release(self) -> None:
        """Close idle connections only: the client may be the user's, or busy with another run's call."""
        client = self._by_loop.get(asyncio.get_running_loop())
        http = self._http(client) if client else None
        # httpx2 can only close a client for good, and a custom transport has no pool.
        for transport in (http._transport, *http._mounts.values()) if http else ():
            for connection in getattr(getattr(transport, "_pool", None), "connections", ()):
                if connection.is_idle():
                    await connection.aclose()


async def read_events(response: httpx2.Response) -> AsyncGenerator[Json, None]:
    """The events of a stream, or the one body of a plain reply, whichever the server chose to send."""
    async with aclosing(response):
        if "event-stream" in response.headers.get("content-type", ""):
            async for event in server_events(response.aiter_bytes()):
                yield event
        else:
            yield loads(await response.aread())
