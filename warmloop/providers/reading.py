"""What the readers of all protocols share: counts that add up, and a reply that is safe to act on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmloop.providers.base import Reply, Stop
from warmloop.providers.errors import TransientError, UnusableReply
from warmloop.providers.wire import Json, dumps
from warmloop.records.base import clean
from warmloop.records.messages import Message, ToolCall
from warmloop.records.usage import Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """A request that is ready to send."""

    path: str
    body: bytes
    stream: bool
    fields: tuple[str, ...] = ()
    """The cache fields in the body. A member of one is written `parent.member`."""
    lifetime: int | None = None
    long: bool = False
    """The long lifetime was asked for, so writes that the vendor does not split are billed at its price."""


class Reader(ABC):
    """Builds one reply, from the events of a stream or from a whole body."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.began = False
        """The prompt has been processed."""
        self.counts: Json = {}
        """The vendor's usage object so far."""

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Take an event or a whole body, and return the text that it adds."""

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def reply(self) -> Reply: ...

    def _usage(
        self, prompt: Any, read: Any, written: Any, long: Any, output: Any, reasoning: Any, cost: Any = None
    ) -> Usage:
        """Each part is held within its whole: some upstreams count a token as both read and written."""
        total = count(prompt)
        reads = min(count(read), total)
        writes = min(count(written), total - reads)
        return Usage(
            input_tokens=total,
            cache_read_input_tokens=reads,
            cache_creation_input_tokens=writes,
            cache_creation_long_input_tokens=writes
            if long is None and self.call.long
            else min(count(long), writes),
            output_tokens=count(output),
            reasoning_tokens=min(count(reasoning), count(output)),
            cost_usd=cost if _is_amount(cost) else None,
        )

    def _reply(
        self,
        stop: Stop | None,
        reason: str,
        *,
        text: str,
        calls: Sequence[ToolCall],
        native: object,
        response_id: object,
        cache_reported: bool,
        diagnostic: str = "",
        served_by: str = "",
    ) -> Reply:
        """`stop` is `None` for an ending that leaves nothing to use. `reason` is the vendor's word."""
        if stop is None or (stop == "tool_use" and not calls):
            raise UnusableReply(f"The reply ended with {reason} and cannot be used")
        if stop == "end" and calls:
            stop = "tool_use"
        message = Message(
            role="assistant",
            content=(clean(text),) if text else (),
            # The calls of an unfinished reply may be cut short, and will have no results.
            tool_calls=tuple(calls) if stop == "tool_use" else (),
            native=dumps(native).decode(),
            response_id=clean(str(response_id or "")),
        )
        return Reply(
            message=message,
            stop=stop,
            detail="" if stop in ("end", "tool_use") else clean(reason),
            usage=self.usage(),
            cache_reported=cache_reported,
            cache_fields=self.call.fields,
            lifetime_seconds=self.call.lifetime,
            diagnostic=clean(diagnostic),
            served_by=clean(served_by),
        )


def cut_short() -> TransientError:
    return TransientError("The response ended before the reply was complete")


def count(value: Any) -> int:
    return int(value) if _is_amount(value) else 0


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def dig(value: Any, *path: str) -> Any:
    """A nested member, where any level may be absent or null."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def first_choice(choices: list[Json] | None) -> Json:
    """`extra_body` can ask for several answers, and a stream interleaves them."""
    return next((choice for choice in choices or () if not choice.get("index")), {})


def tool_call(call_id: object, name: object, arguments: object) -> ToolCall:
    """Arguments that came as text stay as they are."""
    text = arguments if isinstance(arguments, str) and arguments else dumps(arguments or {}).decode()
    return ToolCall(id=clean(str(call_id or "")), name=clean(str(name or "")), arguments=clean(text))
