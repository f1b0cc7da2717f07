"""JSON and server-sent events, read and written without building SDK objects."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from warmloop.providers.errors import PermanentError
from warmloop.records.base import clean

Json = dict[str, Any]


def loads(text: str | bytes) -> Any:
    try:
        return from_json(text, allow_inf_nan=False, cache_strings="keys")
    except (ValueError, TypeError):
        # The fast parser refuses half a surrogate pair, which a stream may complete in its next event.
        return json.loads(text, parse_constant=lambda _: None)


def dumps(value: object) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null")
    except ValueError:
        return clean(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def as_object(text: str) -> Json | None:
    """The object in a text, or `None` when it holds anything else."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := loads(text), dict):
            return value
    return None


def splice(head: Json, key: str, items: list[bytes]) -> bytes:
    """`head` with one more member: a list whose items are already JSON."""
    return b"%b%b]}" % (dumps({**head, key: []})[:-2], b",".join(items))


def with_extra(head: Json, extra_body: str) -> Json:
    """Merge the user's fields in. Objects are merged, tools are added and anything else is replaced."""
    if not extra_body:
        return head
    extra = as_object(extra_body)
    if extra is None:
        raise PermanentError("extra_body is not a JSON object")
    if owned := sorted(extra.keys() & {"messages", "input", "contents", "stream"}):
        raise PermanentError(f"extra_body may not set {', '.join(owned)}")
    if isinstance(extra.get("tools"), list):
        extra["tools"] = [*head.get("tools", ()), *extra["tools"]]
    merged: Json = _merge(head, extra)
    return merged


def _merge(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merge(ours.get(key), value) for key, value in theirs.items()}
    return theirs


def latest(totals: Json, update: Json | None) -> None:
    """Streams repeat running totals, and may leave one out: the last value of each field wins."""
    totals.update({name: value for name, value in (update or {}).items() if value is not None})


async def server_events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[Json, None]:
    """The data of each event. Chat's end marker is given as `{"done": True}`."""
    rest, data = b"", list[bytes]()
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif data and not line.strip():
                if payload := b"\n".join(data).strip():
                    yield _event(payload)
                data = []
    # A last event may lack its blank line. One that was cut short is no event.
    with suppress(ValueError):
        yield _event(b"\n".join([*data, rest.removeprefix(b"data:")]).strip())


def _event(payload: bytes) -> Any:
    return {"done": True} if payload == b"[DONE]" else loads(payload)
