"""Faults and holds that a test injects, and the error that a vendor answers with."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, Self, TypeAlias, TypeVar

from warmloop.testing.emulator.exchange import Exchange
from warmloop.testing.emulator.prompt import Json

T = TypeVar("T")
When: TypeAlias = Callable[[Exchange], object] | None


class Rejected(Exception):
    """An error in the vendor's own words. Its protocol gives it a body."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.status, self.code, self.param = message, status, code, param
        self.retry_after: float | None = None


@dataclass(frozen=True)
class Fault:
    """A failure that each vendor renders in its own form. Make one with a class method."""

    kind: str
    message: str = ""
    retry_after: float | None = None
    field: str = ""
    status: int = 0
    body: Json | str | bytes = b""
    headers: Mapping[str, str] | None = None

    @classmethod
    def overloaded(cls) -> Self:
        return cls("overloaded")

    @classmethod
    def server_error(cls) -> Self:
        return cls("server_error")

    @classmethod
    def rate_limit(cls, retry_after: float | None = None) -> Self:
        return cls("rate_limit", retry_after=retry_after)

    @classmethod
    def quota(cls) -> Self:
        """Money has run out, so no retry will help."""
        return cls("quota")

    @classmethod
    def bad_key(cls) -> Self:
        return cls("bad_key")

    @classmethod
    def unknown_model(cls) -> Self:
        return cls("unknown_model")

    @classmethod
    def bad_request(cls, message: str = "The request is not valid.") -> Self:
        return cls("bad_request", message)

    @classmethod
    def overflow(cls) -> Self:
        return cls("overflow")

    @classmethod
    def disconnect(cls) -> Self:
        """The connection drops before any response, and the request has no effect."""
        return cls("disconnect")

    @classmethod
    def lost_reply(cls) -> Self:
        """The request takes effect, and then the connection drops. For Gemini's cache creation:

        `emu.fail(Fault.lost_reply(), caches=True, when=lambda call: call.method == "POST")`
        """
        return cls("lost_reply")

    @classmethod
    def cut_stream(cls, *, clean: bool = False) -> Self:
        """The reply stops after some text. With `clean` the HTTP body ends properly, so no SDK complains."""
        return cls("short_stream" if clean else "cut_stream")

    @classmethod
    def stream_error(cls) -> Self:
        """A transient error event follows some text. A request that does not stream gets an HTTP error."""
        return cls("stream_error")

    @classmethod
    def error_in_200(cls) -> Self:
        """A 200 holds nothing but a transient error."""
        return cls("error_in_200")

    @classmethod
    def refuse(cls, field: str) -> Self:
        """The endpoint lacks a field, such as `cache_control` or `prompt_cache_options.ttl`.

        It fires only on requests that carry the field, at any depth.
        """
        return cls("refuse", field=field)

    @classmethod
    def raw(cls, status: int, body: Json | str | bytes, headers: Mapping[str, str] | None = None) -> Self:
        return cls("raw", status=status, body=body, headers=headers)

    def applies(self, exchange: Exchange) -> bool:
        if not self.field:
            return True
        named = f'"{self.field.rpartition(".")[2]}"'.encode() in exchange.body
        return named and find_field(exchange.json, self.field) is not None


def find_field(value: object, field: str, path: str = "") -> str | None:
    """The dotted path of the first place where a JSON value carries a field."""
    if f".{path}".endswith(f".{field}"):
        return path
    if not isinstance(value, dict | list):
        return None
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        if found := find_field(child, field, f"{path}.{key}" if path else str(key)):
            return found
    return None


class Hold:
    """Blocks one request until it is released."""

    def __init__(self, after_start: bool) -> None:
        self.after_start = after_start
        self.reached = threading.Event()
        self.released: Future[None] = Future()
        # A running future cannot be cancelled by the request that waits for it.
        self.released.set_running_or_notify_cancel()
        self._once = threading.Lock()

    def release(self) -> None:
        if self._once.acquire(blocking=False):
            self.released.set_result(None)


@dataclass
class Rule(Generic[T]):
    action: T
    when: When
    times: int | None
    caches: bool
    """It watches Gemini's `cachedContents` calls and not model calls."""


def take(rules: list[Rule[T]], exchange: Exchange, fits: Callable[[T], bool]) -> T | None:
    """Use up one firing of the first rule that matches."""
    caches = "/cachedContents" in exchange.path
    for rule in rules:
        if rule.times == 0 or rule.caches != caches or not fits(rule.action):
            continue
        if rule.when is None or rule.when(exchange):
            if rule.times is not None:
                rule.times -= 1
            return rule.action
    return None
