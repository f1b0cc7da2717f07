"""Getting a transcript on any worker: from memory, or by reading history backwards for what is missing.

The workflow holds no transcript and is never queried, so its memory stays flat and a fetch does not wait for
a dead worker's sticky queue.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warmloop.activities.history import CHILD, START, Item, Run, Unreadable
from warmloop.errors import WarmloopError
from warmloop.records import names
from warmloop.records.base import digest
from warmloop.records.calls import ModelCall, ModelResult, Recorded
from warmloop.records.messages import Message
from warmloop.records.plan import Pinned
from warmloop.records.run import RunResult, Submission, TurnRequest
from warmloop.records.transcript import Chunk, Cursor, Definition, Entry, Head, Ref, join, ref

DEFAULT_CACHE_BYTES = 256_000_000
# What Python's objects add to each message. A provider also keeps each one in its wire form.
MESSAGE_OVERHEAD, COPIES = 1_500, 2


class TranscriptError(WarmloopError):
    """History does not hold the transcript that a request names."""


class Link(NamedTuple):
    message: Message
    digest: str
    head: str


@dataclass(slots=True)
class Transcript:
    definition: Definition
    messages: list[Message]
    loose: list[Message]

    def as_sent(self, unsigned: int) -> list[Message]:
        bare = [m.model_copy(update={"native": "", "response_id": ""}) for m in self.messages[:unsigned]]
        return bare + self.messages[unsigned:]


@dataclass(slots=True)
class _Held:
    """What a worker remembers of one workflow."""

    definitions: dict[str, Definition] = field(default_factory=dict)
    chain: list[Link] = field(default_factory=list)
    loose: dict[str, Message] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)


def _extend(chain: list[Link], messages: Iterable[tuple[Message, str]]) -> list[Link]:
    for message, own in messages:
        chain.append(Link(message, own, digest(chain[-1].head if chain else "", own)))
    return chain


def _reaches(chain: Sequence[Link], head: Head) -> bool:
    return head.count == 0 or (len(chain) >= head.count and chain[head.count - 1].head == head.digest)


class Transcripts:
    """A speed-up only, bounded in bytes."""

    def __init__(self, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self._held: OrderedDict[str, _Held] = OrderedDict()

    def keep(self, workflow_id: str, message: Message) -> Ref:
        """Remember a message that was made here, as the next request will probably name it."""
        link, held = ref(message), self._held.setdefault(workflow_id, _Held())
        held.loose[link.digest] = message
        self._resize(workflow_id, link.digest, link.size + MESSAGE_OVERHEAD)
        return link

    def kept(self, workflow_id: str, message_digest: str) -> Message | None:
        return self._held.get(workflow_id, _Held()).loose.get(message_digest)

    def keep_definition(self, workflow_id: str, definition: Definition, own: str) -> None:
        self._held.setdefault(workflow_id, _Held()).definitions = {own: definition}
        self._resize(workflow_id, "definition", len(definition.compact()) + MESSAGE_OVERHEAD)

    def forget(self, workflow_id: str) -> None:
        self.size -= sum(self._held.pop(workflow_id, _Held()).sizes.values())

    async def load(self, run: Run, cursor: Cursor, loose: Sequence[Ref] = ()) -> Transcript:
        search = _Search(cursor, loose, self._held.get(run.workflow_id, _Held()))
        if not search.done:
            async for item in run.backwards():
                await search.take(item)
                if search.done:
                    break
        if not (search.done and search.definition and search.prefix is not None):
            raise TranscriptError(f"The history of {run.workflow_id} lacks a part of the transcript")
        head = cursor.head
        chain = _extend(search.prefix, ((search.found[own], own) for own in search.digests))
        if len(chain) != head.count or not _reaches(chain, head):
            raise TranscriptError(f"The transcript of {run.workflow_id} does not match its digest")
        self._hold(run.workflow_id, cursor, search, chain, head)
        return Transcript(
            search.definition, [link.message for link in chain], [search.found[link.digest] for link in loose]
        )

    def _hold(
        self, workflow_id: str, cursor: Cursor, search: "_Search", chain: list[Link], head: Head
    ) -> None:
        held = self._held.setdefault(workflow_id, _Held())
        for own in search.digests:
            if held.loose.pop(own, None):
                self.size -= held.sizes.pop(own)
        # A ping names an earlier part of the same chain.
        if not _reaches(held.chain, head):
            held.chain = chain
            self._resize(workflow_id, "chain", COPIES * head.size + head.count * MESSAGE_OVERHEAD)
        if search.definition and cursor.definition not in held.definitions:
            self.keep_definition(workflow_id, search.definition, cursor.definition)

    def _resize(self, workflow_id: str, part: str, size: int) -> None:
        sizes = self._held[workflow_id].sizes
        self.size += size - sizes.get(part, 0)
        sizes[part] = size
        self._held.move_to_end(workflow_id)
        while self.size > self.max_bytes:
            self.forget(next(iter(self._held)))


class _Search:
    """Walks from a cursor towards the start. A message is always recorded before anything names it."""

    def __init__(self, cursor: Cursor, loose: Sequence[Ref], held: _Held) -> None:
        self._held, self._chain, self._definition = held, held.chain, cursor.definition
        self._missing: set[str] = set()
        self._chunks: dict[str, dict[int, Chunk]] = {}
        self.definition = held.definitions.get(cursor.definition)
        self.found: dict[str, Message] = {}
        self.prefix: list[Link] | None = None
        self.digests: deque[str] = deque()
        """Of the messages after `prefix`."""
        self._want(loose)
        self._follow(cursor)

    @property
    def done(self) -> bool:
        return self.definition is not None and self.prefix is not None and not self._missing

    def _follow(self, cursor: Cursor) -> None:
        self.digests.extendleft(reversed(self._want(cursor.new)))
        self._base = cursor.base
        if _reaches(self._chain, self._base):
            self._offer_chain(self._chain)

    def _want(self, entries: Sequence[Entry]) -> list[str]:
        digests = [ref(entry).digest for entry in entries]
        for entry, own in zip(entries, digests, strict=True):
            if message := entry if isinstance(entry, Message) else self._held.loose.get(own):
                self.found[own] = message
                self._missing.discard(own)
            elif own not in self.found:
                self._missing.add(own)
        return digests

    def _offer_chain(self, chain: list[Link]) -> None:
        if self.prefix is None and _reaches(chain, self._base):
            self.prefix = chain[: self._base.count]
        if self._missing:
            self._offer(link.message for link in chain if link.digest in self._missing)

    def _offer(self, entries: Iterable[Entry | None]) -> None:
        for entry in entries:
            if isinstance(entry, Message) and (own := ref(entry).digest) in self._missing:
                self._missing.remove(own)
                self.found[own] = entry

    def _offer_definition(self, definition: Definition | None) -> None:
        if self.definition is None and definition and definition.digest == self._definition:
            self.definition = definition

    async def take(self, item: Item) -> None:
        name, given, result = item.name, item.input, item.result
        if name == names.MODEL and given and not result:
            if self.prefix is None:
                prompt = (await given.read(ModelCall)).prompt
                if prompt.new and prompt.head == self._base:
                    self._follow(prompt)
        elif name == names.PIN and result:
            self._offer_definition((await result.read(Pinned)).definition)
        elif sealed := {names.CHUNK: given, names.IMPORT: result}.get(name):
            try:
                self._take_chunk(await sealed.read(Chunk))
            except Unreadable:
                return  # Anyone may send a signal.
        elif self._missing:
            self._offer([await _message_in(item)])

    def _take_chunk(self, piece: Chunk) -> None:
        pieces = self._chunks.setdefault(piece.parcel, {})
        pieces[piece.index] = piece
        if all(index in pieces for index in range(piece.count)):
            parcel = join([pieces[index] for index in range(piece.count)])
            del self._chunks[piece.parcel]
            self._offer_definition(parcel.definition)
            self._offer_chain(_extend([], ((message, ref(message).digest) for message in parcel.chain)))
            self._offer(parcel.loose)


async def _message_in(item: Item) -> Entry | None:
    name, given, result = item.name, item.input, item.result
    if name == names.MODEL and result:
        return (await result.read(ModelResult)).message
    if name in (names.TOOL, names.CONTEXT) and result:
        return (await result.read(Recorded)).entry
    if name == START and given:
        return (await given.read(Submission)).entry()
    if name == names.TURN and given:
        return (await given.read(TurnRequest)).entry()
    if name == CHILD and given and result and (caller := (await given.read(Submission)).caller):
        return caller.message(await result.read(RunResult))
    return None
