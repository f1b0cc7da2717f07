"""The vendor-neutral transcript."""

import base64
import mimetypes
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self, get_args

from warmloop.records.base import Record, clean

MediaType = Literal["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"]


class Media(Record):
    """An image or a PDF, in a prompt or a tool result."""

    media_type: MediaType
    data: str
    """Standard base64, as every vendor takes it."""
    name: str = ""

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str, name: str = "") -> Self:
        if media_type not in get_args(MediaType):
            raise ValueError(
                f"{name or 'The file'} is {media_type}; models take {', '.join(get_args(MediaType))}"
            )
        if not content:
            raise ValueError(f"{name or 'The file'} is empty")
        return cls(media_type=media_type, data=base64.b64encode(content).decode(), name=name)

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        file = Path(path)
        known = mimetypes.MimeTypes()
        known.add_type("image/webp", ".webp")  # Missing before Python 3.13.
        return cls.from_bytes(
            file.read_bytes(), known.guess_type(file.name)[0] or "of no known type", file.name
        )


class ToolCall(Record):
    id: str
    """The vendor's id. A provider may leave it empty; the engine fills it and makes it unique."""
    name: str
    arguments: str
    """JSON as text, so that no converter reorders it. It may be malformed."""


class Message(Record):
    """One entry of a transcript. Each tool result is its own message, in call order."""

    role: Literal["user", "assistant", "tool"]
    content: tuple[str | Media, ...] = ()

    tool_calls: tuple[ToolCall, ...] = ()
    native: str = ""
    """An assistant's blocks as the vendor sent them, as opaque JSON text with signatures and key order.

    When it is empty, the provider rebuilds the message from `content` and `tool_calls`.
    """
    response_id: str = ""

    call_id: str = ""
    name: str = ""
    is_error: bool = False

    @property
    def text(self) -> str:
        return "".join(part for part in self.content if isinstance(part, str))


def user_message(text: str) -> Message:
    return Message(role="user", content=(text,))


def tool_message(
    call_id: str, name: str, parts: Iterable[str | Media], *, is_error: bool = False, max_text: int = 2_000
) -> Message:
    """A tool's result, with its text cut to `max_text` bytes in all."""
    content: list[str | Media] = []
    total = 0
    for part in parts:
        if isinstance(part, str):
            data = clean(part).encode()
            if total < max_text:
                content.append(data[: max_text - total].decode(errors="ignore"))
            total += len(data)
        else:
            content.append(part)
    if total > max_text:
        content.append(
            f"\n[Cut: this result has {total:,} bytes, and only the first {max_text:,} are shown.]"
        )
    return Message(role="tool", content=tuple(content), call_id=call_id, name=name, is_error=is_error)
