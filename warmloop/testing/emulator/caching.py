"""The two ways in which vendors cache a prefix: at chosen points, or wherever two prompts agree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import accumulate

from warmloop.testing.emulator.prompt import BYTES_PER_TOKEN, Block, encode
from warmloop.testing.emulator.state import Entries, Entry


class Prefix:
    """For each block of a prompt, the key and the size of everything up to and including it."""

    def __init__(self, scope: bytes, blocks: Sequence[Block], scale: float) -> None:
        self.scope, self.blocks = scope, blocks
        self.ends = [round(end * scale) for end in accumulate(block.tokens for block in blocks)]
        self.keys: list[bytes] = []
        running = sha256(scope)
        for block in blocks:
            running.update(block.identity)
            self.keys.append(running.digest())

    def size(self, index: int) -> int:
        return self.ends[index] if index >= 0 else 0

    def inner_keys(self, index: int, step: int) -> Iterator[bytes]:
        """The keys at every `step` tokens inside one block."""
        block, width = self.blocks[index], step * BYTES_PER_TOKEN
        running = sha256((self.keys[index - 1] if index else self.scope) + block.role.encode())
        data = encode(block.text)
        for end in range(width, len(data) + 1, width):
            running.update(data[end - width : end])
            yield running.digest()


@dataclass
class Bill:
    """What a request reads and writes. The writes are stored only once its response begins."""

    read: int = 0
    written: int = 0
    written_long: int = 0
    writes: list[tuple[bytes, Entry]] = field(default_factory=list)


def live_entries(entries: Entries, prefix: Prefix, indexes: Iterable[int], at: float) -> dict[int, Entry]:
    return {index: entry for index in indexes if (entry := entries.live(prefix.keys[index], at))}


def at_points(
    prefix: Prefix, points: dict[int, float], hits: dict[int, Entry], short: float, at: float
) -> Bill:
    """Read up to the last hit and write from there to the last point, each point for its own lifetime."""
    hit = max(hits, default=-1)
    read = prefix.size(hit)
    last_long = max((index for index, ttl in points.items() if ttl > short), default=-1)
    # A point inside the part that was read is stored for nothing, so it cannot outlive what was paid for.
    unpaid = {index: min(ttl, hits[hit].ttl) for index, ttl in points.items() if index < hit}
    return Bill(
        read=read,
        written=max(0, prefix.size(max(points, default=-1)) - read),
        written_long=max(0, prefix.size(last_long) - read),
        writes=[
            (prefix.keys[index], Entry(ttl, at + ttl))
            for index, ttl in (points | unpaid).items()
            if index not in hits
        ],
    )


def automatic(
    entries: Entries, prefix: Prefix, at: float, *, ttl: float, grain: int, minimum: int = 0
) -> Bill:
    """Read the longest prefix that any live prompt shares, in whole grains. Writes are free."""
    step = grain if 1 < grain < 128 else 128
    whole = 0
    while whole < len(prefix.keys) and (entry := entries.live(prefix.keys[whole], at)):
        entry.renew(at, ttl)
        whole += 1
    shared = prefix.size(whole - 1)
    if whole < len(prefix.keys):
        for key in prefix.inner_keys(whole, step):
            if not entries.live(key, at):
                break
            shared = min(shared + step, prefix.ends[whole])
    shared -= shared % grain
    bill = Bill(read=shared if shared >= minimum else 0)
    for index in range(whole, len(prefix.keys)):
        # The keys inside a block share its entry, so they are renewed with it.
        entry = Entry(ttl, at + ttl)
        bill.writes += [(key, entry) for key in (*prefix.inner_keys(index, step), prefix.keys[index])]
    return bill
