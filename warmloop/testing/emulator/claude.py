"""Claude's rules for markers and thinking, which hold on every platform that serves it."""

from collections.abc import Iterator, Sequence
from hashlib import sha256

from warmloop.testing.emulator.caching import Bill, Prefix, at_points, live_entries
from warmloop.testing.emulator.faults import Rejected
from warmloop.testing.emulator.prompt import Block, Json, encode, setting
from warmloop.testing.emulator.signatures import WIDTH, content_key, short, sign, verify
from warmloop.testing.emulator.state import Entries, Entry

LIFETIMES = {"5m": 300.0, "1h": 3600.0}
MAX_MARKERS = 4
LOOKBACK = 20


def marks_of(*parts: Json) -> list[str]:
    return [part["cache_control"].get("ttl", "5m") for part in parts if part.get("cache_control")]


def _unmarkable(block: Block) -> str | None:
    if block.kind == "reasoning":
        return "thinking blocks"
    if block.kind == "deferred":
        return "tools with defer_loading"
    return "empty text blocks" if block.kind == "content" and not (block.text or block.media) else None


def mark_tail(blocks: Sequence[Block], ttl: str) -> None:
    """A top-level marker goes on the last block that can carry one."""
    last = next((block for block in reversed(blocks) if not _unmarkable(block)), None)
    if last and last.marks and ttl not in last.marks:
        raise Rejected(f"cache_control: ttl='{ttl}' differs from the ttl of {last.path}.cache_control.")
    if last and not last.marks:
        last.marks = [ttl]


def check_markers(blocks: Sequence[Block]) -> None:
    markers = [(block, ttl) for block in blocks for ttl in block.marks]
    if len(markers) > MAX_MARKERS:
        raise Rejected(f"A maximum of 4 blocks with cache_control may be provided. Found {len(markers)}.")
    before = "1h"
    for block, ttl in markers:
        if what := _unmarkable(block):
            raise Rejected(f"{block.path}: cache_control cannot be set for {what}")
        if ttl not in LIFETIMES:
            raise Rejected(f"{block.path}.cache_control.ttl: Input should be '5m' or '1h'")
        if (before, ttl) == ("5m", "1h"):
            raise Rejected(
                f"{block.path}.cache_control.ttl: a ttl='1h' cache_control block "
                "must not come after a ttl='5m' cache_control block."
            )
        before = ttl


def with_settings(blocks: Sequence[Block], speed: object, *others: object) -> list[Block]:
    """A new speed loses the system prompt and the messages. Other settings and images lose the messages."""
    tools = [block for block in blocks if block.kind == "definition"]
    rest = [block for block in blocks if block.kind not in ("definition", "deferred")]
    start = next((i for i, block in enumerate(rest) if block.role != "system"), len(rest))
    images = any(item.type.startswith("image") for block in rest for item in block.media)
    return [*tools, setting(speed), *rest[:start], setting(images, *others), *rest[start:]]


def _lookback(blocks: Sequence[Block], marker: int, merge_runs: bool) -> Iterator[int]:
    positions = 0
    for index in range(marker, -1, -1):
        kind = blocks[index].kind
        in_run = (
            merge_runs and index < marker and kind in ("call", "result") and blocks[index + 1].kind == kind
        )
        positions += not in_run and kind != "setting"
        if positions > LOOKBACK:
            return
        yield index


def look_up(entries: Entries, prefix: Prefix, at: float, minimum: int, *, merge_runs: bool = True) -> Bill:
    """With `merge_runs`, adjacent calls or results are one position. Bedrock counts each of them."""
    points = {
        index: LIFETIMES[block.marks[0]]
        for index, block in enumerate(prefix.blocks)
        if block.marks and prefix.ends[index] >= minimum
    }
    hits: dict[int, Entry] = {}
    for marker in points:
        if found := live_entries(entries, prefix, _lookback(prefix.blocks, marker, merge_runs), at):
            hits[max(found)] = found[max(found)]
    # There is no upgrade: a 5m hit counts for nothing when a later 1h marker misses.
    missed = max((i for i, ttl in points.items() if ttl == LIFETIMES["1h"] and i not in hits), default=-1)
    hits = {i: entry for i, entry in hits.items() if i > missed or entry.ttl == LIFETIMES["1h"]}
    for entry in hits.values():
        entry.renew(at)
    return at_points(prefix, points, hits, LIFETIMES["5m"], at)


def sign_thinking(blocks: Sequence[Block], text: str) -> str:
    """Binds a thinking block to the prompt, to the thinking block before it and to its own text."""
    last = next((block.signature for block in reversed(blocks) if block.kind == "reasoning"), "")
    said = content_key(block for block in blocks if block.kind != "deferred")
    return sign("claude", said, short(last.encode()), short(encode(text)))


def check_thinking(blocks: Sequence[Block], *, bound: bool, drop: bool = False) -> list[Block]:
    """The blocks that the model is shown. Thinking may be left out at either end, but with no gaps."""
    running, last, kept = sha256(), "", []
    for block in blocks:
        if block.kind == "reasoning":
            fields = verify("claude", block.signature)
            invalid = f"{block.path}: Invalid `signature` in `thinking` block"
            if fields is None or fields[2] != short(encode(block.text)):
                raise Rejected(invalid)
            gap = last and fields[1] != short(last.encode())
            if bound and (gap or fields[0] != running.digest()[:WIDTH]):
                if drop:
                    continue
                raise Rejected(f"{invalid}. The block is bound to a different conversation.")
            last = block.signature
        elif block.kind != "deferred":
            running.update(block.meaning)
        kept.append(block)
    return kept
