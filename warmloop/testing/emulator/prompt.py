"""The neutral form of a prompt: a flat list of blocks, and the view of it that scripts get."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal, TypeAlias

Json: TypeAlias = dict[str, Any]
Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
Kind: TypeAlias = Literal["definition", "deferred", "setting", "content", "call", "result", "reasoning"]

BYTES_PER_TOKEN = 4
PAGE_TOKENS = 1500
"""What an image or one page of a document counts for."""
PAGE_BASE64 = 140_000
"""Files are not opened. A page is taken to be 100 KB."""

dumps = json.JSONEncoder(separators=(",", ":")).encode
canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def digest(*values: object) -> bytes:
    return sha256(encode(repr(values))).digest()


def count_tokens(text: str) -> int:
    return -(-len(text if text.isascii() else encode(text)) // BYTES_PER_TOKEN)


@dataclass(frozen=True, slots=True)
class Media:
    type: str
    data: str
    """Base64, or a reference to the file."""

    @property
    def tokens(self) -> int:
        return PAGE_TOKENS * (1 if self.type.startswith("image") else 1 + len(self.data) // PAGE_BASE64)


@dataclass(slots=True)
class Block:
    """One position in a prompt. Markers and the place on the wire are no part of its identity."""

    role: Role
    kind: Kind
    text: str = ""
    id: str = ""
    name: str = ""
    signature: str = ""
    media: Sequence[Media] = ()
    is_error: bool = False
    value: object = None
    """The JSON that `text` spells out, where a signature ignores the order of its keys."""
    marks: Sequence[str] = ()
    """The lifetime that each cache marker on this block asks for."""
    path: str = ""
    opens: bool = False
    """Whether a new message starts here."""
    tokens: int = field(init=False)
    identity: bytes = field(init=False)
    meaning: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = 0 if self.kind in ("setting", "deferred") else max(1, count_tokens(self.text))
        label = f"{self.role}\0{self.kind}\0{self.id}\0{self.name}\0{self.signature}\0{self.is_error}\0"
        for item in self.media:
            self.tokens += item.tokens
            label += f"{item.type}\0{item.data}\0"
        self.identity = self.meaning = sha256(encode(label + self.text)).digest()
        if self.value is not None:
            self.meaning = sha256(encode(label + canonical(self.value))).digest()


def parts_of(content: str | list[Json] | None) -> list[Json]:
    """A plain string is the same prompt as one text part."""
    if not content:
        return []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def setting(*values: object) -> Block:
    """A block that the model does not see, but that ends a cached prefix when it changes."""
    return Block("system", "setting", canonical(values))


def as_message(blocks: Iterable[Block]) -> list[Block]:
    """Flag where the message starts, and where the user's own words start after tool results."""
    message = list(blocks)
    for i, block in enumerate(message):
        block.opens = i == 0 or (block.role == "user" and message[i - 1].role == "tool")
    return message


def turn_start(blocks: Sequence[Block]) -> int:
    """Where the last user message that is not a tool result stands."""
    return next((i for i in reversed(range(len(blocks))) if blocks[i].role == "user"), 0)


def without_old_reasoning(blocks: list[Block]) -> list[Block]:
    """Older models are shown the reasoning of the current turn only."""
    start = turn_start(blocks)
    return [block for i, block in enumerate(blocks) if i >= start or block.kind != "reasoning"]


def unpaired(blocks: Sequence[Block]) -> Block | None:
    """The first call whose result does not follow at once, or the first result that answers no call."""
    waiting: list[Block] = []
    for block in blocks:
        if block.kind == "result":
            call = next((call for call in waiting if call.id == block.id), None)
            if call is None:
                return block
            waiting.remove(call)
        elif waiting and (block.opens or block.role != "assistant"):
            break
        elif block.kind == "call":
            waiting.append(block)
    return waiting[0] if waiting else None


@dataclass(frozen=True)
class Call:
    """A tool call. A string for `arguments` goes out as it is, and `id=""` leaves the call without an id."""

    name: str
    arguments: Json | str = field(default_factory=dict)
    id: str | None = None

    @property
    def raw(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else dumps(self.arguments)

    @property
    def parsed(self) -> Json | None:
        """The arguments as an object, or `None` if they are malformed."""
        try:
            value = json.loads(self.raw)
        except ValueError:
            return None
        return value if isinstance(value, dict) else None


@dataclass
class Message:
    """Each tool result is a message of its own, with the role `tool`."""

    role: Role
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    media: list[str] = field(default_factory=list)
    is_error: bool = False
    call_id: str = ""

    def add(self, block: Block) -> None:
        if block.kind == "call":
            parsed = Call(block.name, block.text).parsed
            self.calls.append(Call(block.name, block.text if parsed is None else parsed, block.id))
        elif block.kind != "reasoning":
            # The assistant's parts may be the deltas of one text.
            apart = self.text and block.text and self.role != "assistant"
            self.text += "\n\n" + block.text if apart else block.text
            self.media += [item.type for item in block.media]


@dataclass
class Prompt:
    """What the model is shown, in the same shape for every vendor."""

    model: str
    blocks: list[Block] = field(repr=False)
    schema: Json | None = None
    tools_allowed: bool = True

    @property
    def system(self) -> str:
        return "\n\n".join(b.text for b in self.blocks if b.role == "system" and b.kind == "content")

    @property
    def tools(self) -> list[str]:
        return [block.name for block in self.blocks if block.kind in ("definition", "deferred")]

    @cached_property
    def messages(self) -> list[Message]:
        return _messages(self.blocks)

    @property
    def step(self) -> int:
        """The number of assistant messages."""
        return sum(block.opens and block.role == "assistant" for block in self.blocks)

    @property
    def last_user(self) -> str:
        asked = _messages(block for block in self.blocks if block.role == "user")
        return asked[-1].text if asked else ""

    @property
    def results(self) -> list[str]:
        """The texts of the tool results after the last assistant message."""
        texts: list[str] = []
        for block in reversed(self.blocks):
            if block.role == "assistant":
                break
            if block.kind == "result":
                texts.insert(0, block.text)
        return texts


def _messages(blocks: Iterable[Block]) -> list[Message]:
    messages: list[Message] = []
    for block in blocks:
        if block.role == "system":
            continue
        if block.kind == "result":
            messages.append(Message("tool", is_error=block.is_error, call_id=block.id))
        elif block.opens or not messages or messages[-1].role != block.role:
            messages.append(Message(block.role))
        messages[-1].add(block)
    return messages
