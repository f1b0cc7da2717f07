"""What the server needs from a wire protocol, and the steps that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from warmloop.testing.emulator.caching import Bill, Prefix
from warmloop.testing.emulator.exchange import Exchange
from warmloop.testing.emulator.faults import Fault, Rejected, find_field
from warmloop.testing.emulator.prompt import Block, Json, Prompt, count_tokens, digest, dumps
from warmloop.testing.emulator.script import THOUGHT, Say
from warmloop.testing.emulator.signatures import content_key
from warmloop.testing.emulator.state import Fingerprint, State

MIDWAY: Json = {}
"""Follows each delta of a stream. A stream is cut or held at the first of these."""


class Endpoint(ABC):
    """One request to a vendor: who sent it, and how it is refused."""

    errors: ClassVar[Mapping[str, tuple[str, int, str | None]]]
    """The message, status and code for each kind of fault."""

    def __init__(self, state: State, exchange: Exchange, route: Mapping[str, str]) -> None:
        self.state, self.exchange, self.route = state, exchange, route
        self.model = route.get("model", "")
        self.body: Json = {}

    @property
    def key(self) -> str:
        headers = self.exchange.headers
        named = headers.get("x-api-key") or headers.get("api-key") or headers.get("x-goog-api-key")
        return named or headers.get("authorization", "").removeprefix("Bearer").strip()

    @property
    def account(self) -> bytes:
        """On Google's cloud it is the project and the region, since tokens come and go."""
        return digest(self.exchange.vendor, self.route.get("project") or self.key)

    def open(self) -> None:
        self.body = self.exchange.json if self.exchange.body else {}

    def authenticate(self) -> None:
        if not self.key:
            raise self.rejection(Fault.bad_key())

    def size(self, blocks: Sequence[Block]) -> int:
        return round(sum(block.tokens for block in blocks) * self.state.token_scale)

    def rejection(self, fault: Fault) -> Rejected:
        if fault.kind == "bad_request":
            return Rejected(fault.message)
        if fault.kind == "refuse":
            return self.unsupported(fault.field, find_field(self.body, fault.field) or fault.field)
        message, status, code = self.errors[fault.kind]
        error = Rejected(message.format(**self.figures()), status, code)
        error.retry_after = fault.retry_after
        return error

    def figures(self) -> dict[str, object]:
        """The values that error messages quote."""
        return {"model": self.model, "tokens": self.exchange.input_tokens, "window": 0}

    def error_headers(self, error: Rejected) -> dict[str, str]:
        return {} if error.retry_after is None else {"retry-after": f"{error.retry_after:g}"}

    @abstractmethod
    def unsupported(self, field: str, path: str) -> Rejected: ...

    @abstractmethod
    def error_body(self, error: Rejected) -> Json: ...


class Protocol(Endpoint):
    """One model call. The server runs `open`, `admit`, `answer` and `begin`, in that order."""

    call_prefix: ClassVar[str] = "call_"
    stream_type = "text/event-stream"
    stream = False
    thinks = False
    limit: int | None = None
    window: int
    prompt: Prompt
    say: Say
    bill: Bill

    @abstractmethod
    def reader(self) -> Callable[[Json], Prompt]:
        """Take in the request's settings. The result reads its prompt, and must not hold on to `self`."""

    @abstractmethod
    def check(self) -> None:
        """Raise what the vendor would, and leave in `self.blocks` what the model is shown."""

    @abstractmethod
    def look_up(self) -> Bill: ...

    @abstractmethod
    def reply(self) -> Json: ...

    @abstractmethod
    def events(self, reply: Json) -> Iterator[Json]: ...

    def open(self) -> None:
        super().open()
        self.prompt = self.exchange.open(self.body, self.reader())
        self.blocks = self.prompt.blocks
        self.window = self.state.window or self.window
        self.exchange.input_tokens = self.size(self.blocks)

    def admit(self) -> None:
        self.authenticate()
        self.check()
        self.exchange.input_tokens = self.size(self.blocks)
        if self.exchange.input_tokens > self.window:
            raise self.rejection(Fault.overflow())

    def answer(self, say: Say) -> None:
        """Settle the reply and the bill. Reads renew their entries from the start of the request."""
        exchange, self.seed = self.exchange, content_key(self.prompt.blocks)
        calls = [
            replace(call, id=self.call_prefix + digest(self.seed, i).hex()[:24]) if call.id is None else call
            for i, call in enumerate(say.calls)
        ]
        self.say = replace(say, calls=calls, thinking=say.thinking and self.thinks).within(self.limit)
        self.id = digest(self.seed, self.model, exchange.ping).hex()[:24]
        self.bill = bill = self.look_up()
        exchange.read, exchange.written, exchange.written_long = bill.read, bill.written, bill.written_long
        self.thought_tokens = count_tokens(THOUGHT) if self.say.thinking else 0
        exchange.output_tokens = (self.limit or 0) if exchange.ping else self.say.tokens + self.thought_tokens

    def begin(self) -> None:
        """The response begins, so other requests can now read what this one wrote."""
        for key, entry in self.bill.writes:
            rival = self.state.entries.get(key)
            if rival is None or rival.expires <= entry.expires:
                self.state.entries.put(key, entry)

    def prefix(self, blocks: Sequence[Block], *scope: object) -> Prefix:
        return Prefix(digest(self.account, self.model, *scope), blocks, self.state.token_scale)

    def figures(self) -> dict[str, object]:
        tokens = self.exchange.input_tokens
        return super().figures() | {"window": min(self.window, tokens - 1)}

    def compare(self, prefix: Prefix, own_id: str, other_id: str | None, **parts: Any) -> tuple[str, int]:
        """Remember this request, and name the first part in which it departs from an earlier one.

        The name is `unknown` if that one is not remembered, `rest` for the messages and empty if this one
        extends it. The number is the size of the earlier prompt.
        """
        other = self.state.fingerprints.get(digest(self.account, other_id))
        own = {name: digest(value) for name, value in parts.items()}
        mine = Fingerprint(own, len(prefix.keys), prefix.keys[-1], prefix.ends[-1])
        self.state.fingerprints.put(digest(self.account, own_id), mine)
        if other is None:
            return "unknown", 0
        extends = other.length <= mine.length and prefix.keys[other.length - 1] == other.key
        changed = (name for name, value in own.items() if other.parts.get(name) != value)
        return next(changed, "" if extends else "rest"), other.tokens

    def error_event(self, error: Rejected, *, started: bool) -> Json:
        return self.error_body(error)

    def frame(self, event: Json) -> bytes:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {dumps(event)}\n\n".encode()

    def closing(self) -> bytes:
        """What follows the last event of a stream."""
        return b""
