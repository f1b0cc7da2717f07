"""How history names a transcript without holding it again.

A message is recorded once, where it was made. A request names its transcript by the head of a hash chain
and the entries added since, and the messages are found again by their digests.
"""

import zlib
from collections.abc import Iterable, Sequence

from warmloop.records.base import Record, Stored, digest
from warmloop.records.messages import Message
from warmloop.records.model import Settings, ToolSpec

MAX_TRANSCRIPT_BYTES = 24_000_000
"""Under the vendors' limit on a request, and under half of Temporal's on a history."""

MAX_HELD_BYTES = MAX_TRANSCRIPT_BYTES * 5 // 4
"""With prompts that are not sent yet, as compaction may still make room for them."""

SHOWN_BYTES = 1_000
"""A message up to this size is repeated in the next request's input, where it is easier to read."""

CHUNK_BYTES = 370_000
"""One payload after base64, even if it does not compress."""

MEDIA_TOKENS = 2_000


class Ref(Record):
    """A message that is recorded elsewhere in the same history."""

    digest: str
    size: int
    tokens: int
    """An estimate."""


Entry = Message | Ref


def ref(entry: Entry) -> Ref:
    if isinstance(entry, Ref):
        return entry
    data = entry.compact()
    media = [len(part.data) for part in entry.content if not isinstance(part, str)]
    tokens = (len(data) - sum(media)) // 4 + MEDIA_TOKENS * len(media)
    return Ref(digest=digest(data), size=len(data), tokens=tokens)


def shrink(entry: Entry, limit: int = SHOWN_BYTES) -> Entry:
    """What a workflow keeps of a message that history already holds."""
    short = ref(entry)
    return entry if short.size <= limit else short


class Head(Record):
    """The end of a chain. Equal digests mean equal transcripts."""

    count: int = 0
    size: int = 0
    digest: str = ""

    def then(self, entries: Iterable[Entry]) -> "Head":
        count, size, last = self.count, self.size, self.digest
        for link in map(ref, entries):
            count, size, last = count + 1, size + link.size, digest(last, link.digest)
        return Head(count=count, size=size, digest=last)


class Definition(Record):
    """The stable start of every request."""

    settings: Settings
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()

    @property
    def digest(self) -> str:
        return digest(self.compact())


class Cursor(Record):
    """A whole prompt, by reference."""

    definition: str
    base: Head = Head()
    new: tuple[Entry, ...] = ()
    unsigned: int = 0
    """This many leading messages go without the vendor's own blocks, whose signatures no longer hold."""

    @property
    def head(self) -> Head:
        return self.base.then(self.new)

    def add(self, *entries: Entry) -> "Cursor":
        return self.model_copy(update={"new": (*self.new, *entries)})

    def at(self, base: Head) -> "Cursor":
        return self.model_copy(update={"base": base, "new": ()})


class Parcel(Record):
    """What may be too large for one payload: a transcript that moves to another run, or one big message."""

    definition: Definition | None = None
    chain: tuple[Message, ...] = ()
    loose: tuple[Message, ...] = ()


class ChunkHeader(Stored):
    parcel: str
    index: int
    count: int


class Chunk(ChunkHeader):
    data: bytes


def chunk(parcel_id: str, data: bytes, index: int) -> Chunk:
    # Compressed one by one, so that chunks cut by different workers fit together.
    piece = zlib.compress(data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES], 1)
    return Chunk(parcel=parcel_id, index=index, count=chunk_count(data), data=piece)


def chunk_count(data: bytes) -> int:
    return -(-len(data) // CHUNK_BYTES)


def join(chunks: Sequence[Chunk]) -> Parcel:
    return Parcel.model_validate_json(b"".join(zlib.decompress(piece.data) for piece in chunks))
