"""Turns a transcript into JSON, so that a message is encoded once however often it is sent."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from warmloop.providers.wire import Json, dumps, loads
from warmloop.records.messages import Media, Message, ToolCall

EMPTY = "(empty)"
"""Stands in for blank content, which vendors refuse."""
_CONTINUE = Message(role="user", content=("Continue.",))
_BLANK = Message(role="user")


class Transcript:
    """One protocol's rules for laying messages out."""

    def __init__(
        self,
        encode: Callable[[Message], list[Json]],
        *,
        results: bytes = b"%b",
        resumes: bool = False,
        media_in_results: bool = True,
    ) -> None:
        self._encode = encode
        self._results = results
        """What encloses the results of one step."""
        self._resumes = resumes
        """The vendor goes on from its own unfinished message. Others need a user message to answer."""
        self._media_in_results = media_in_results
        # By identity, as hashing a record costs as much as encoding it. An entry dies with its message.
        self._known: dict[int, tuple[bytes, bytes, weakref.ref[Message]]] = {}

    def items(
        self,
        messages: Sequence[Message],
        tail: str = "",
        marked: Collection[int] = (),
        mark: Callable[[Json], object] = id,
    ) -> list[bytes]:
        """The protocol's list of messages. `mark` edits the item that ends at each marked message."""
        if tail.strip():
            messages = [*messages, Message(role="user", content=(tail,))]
        items: list[bytes] = []
        results: list[bytes] = []
        attached: list[bytes] = []
        previous = _BLANK
        for index, message in enumerate(messages or [_BLANK]):
            data, media, _ = self._known.get(id(message)) or self._learn(message)
            role = message.role
            if role == "tool":
                results.append(data)
                if media:
                    attached.append(media)
            else:
                if results or role == "assistant":
                    items += self._close(previous, results, attached)
                items.append(data)
            if index in marked:
                # Attachments follow the results, so the stable prefix ends with them.
                ending = attached or results or items
                mark(last := loads(ending[-1]))
                ending[-1] = dumps(last)
            previous = message
        return items + self._close(previous, results, attached)

    def _close(self, previous: Message, results: list[bytes], attached: list[bytes]) -> list[bytes]:
        """What is still to be said before the model's turn."""
        if results:
            closing = [self._results % b",".join(results), *attached]
            results.clear()
            attached.clear()
            return closing
        if previous.role == "assistant" and not (self._resumes and previous.native):
            return [self._json(_CONTINUE)]
        return []

    def _learn(self, message: Message) -> tuple[bytes, bytes, "weakref.ref[Message]"]:
        attached = b""
        if message.role == "tool" and not self._media_in_results and (media := media_of(message)):
            label = f"Attached to the result of tool call {message.call_id}:"
            attached = self._json(Message(role="user", content=(label, *media)))
        key, known = id(message), self._known
        entry = known[key] = (
            self._json(message),
            attached,
            weakref.ref(message, lambda _: known.pop(key, None)),
        )
        return entry

    def _json(self, message: Message) -> bytes:
        return dumps(self._encode(message))[1:-1]


def said(message: Message) -> list[str | Media]:
    """The parts of a message that are not blank."""
    return [part for part in message.content if not isinstance(part, str) or part.strip()]


def media_of(message: Message) -> list[Media]:
    return [part for part in message.content if isinstance(part, Media)]


def data_url(media: Media) -> str:
    return f"data:{media.media_type};base64,{media.data}"


def replayed(
    message: Message, is_call: Callable[[Json], bool], rename: Callable[[Json, ToolCall], Json]
) -> list[Json]:
    """The vendor's own blocks. The i-th call takes the engine's i-th id, or is left out if it has none."""
    calls = iter(message.tool_calls)
    blocks: list[Any] = []
    for block in loads(message.native):
        if not is_call(block):
            blocks.append(block)
        elif call := next(calls, None):
            blocks.append(rename(block, call))
    return blocks


def last_reply(messages: Sequence[Message]) -> int | None:
    """The index of the last assistant message, if this vendor wrote it and gave it an id."""
    for index in reversed(range(len(messages))):
        if (message := messages[index]).role == "assistant":
            return index if message.native and message.response_id else None
    return None
