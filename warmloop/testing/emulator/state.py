"""What the vendors remember between requests, and the clock that it ages by."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from warmloop.testing.emulator.prompt import Block

V = TypeVar("V")


class Clock:
    """Seconds since the epoch. It starts at the real time."""

    def __init__(self, speed: float) -> None:
        self.speed, self.offset, self.started = speed, time.time(), time.monotonic()

    def now(self) -> float:
        return self.offset + (time.monotonic() - self.started) * self.speed


class Recent(Generic[V]):
    """A map that forgets what was used longest ago, so that memory stays bounded in long runs."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.load = capacity, 0
        self.items: OrderedDict[bytes, tuple[V, int]] = OrderedDict()

    def get(self, key: bytes) -> V | None:
        if key not in self.items:
            return None
        self.items.move_to_end(key)
        return self.items[key][0]

    def put(self, key: bytes, value: V, weight: int = 1) -> None:
        self.load += weight - self.items.pop(key, (value, 0))[1]
        self.items[key] = value, weight
        while self.load > self.capacity:
            self.load -= self.items.popitem(last=False)[1][1]

    def clear(self) -> None:
        self.items.clear()
        self.load = 0


@dataclass(slots=True)
class Entry:
    """A cached prefix."""

    ttl: float
    expires: float

    def renew(self, at: float, ttl: float | None = None) -> None:
        self.expires = max(self.expires, at + (self.ttl if ttl is None else ttl))


class Entries(Recent[Entry]):
    """Every vendor's cached prefixes. A key covers the vendor, the account and the model."""

    def live(self, key: bytes, at: float) -> Entry | None:
        entry = self.get(key)
        return entry if entry and at < entry.expires else None


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Enough of a request to say later why another one did not extend it."""

    parts: dict[str, bytes]
    length: int
    key: bytes
    tokens: int


@dataclass(frozen=True, slots=True)
class StoredResponse:
    earlier: "StoredResponse | None"
    blocks: list[Block]


@dataclass
class GeminiCache:
    """One explicit cache."""

    name: str
    display_name: str
    model: str
    tokens: int
    created_at: float
    updated_at: float
    expires_at: float
    account: bytes = field(repr=False)
    blocks: list[Block] = field(repr=False)
    tools_allowed: bool = field(repr=False)
    clock: Clock = field(repr=False)
    deleted_at: float | None = None

    @property
    def deleted(self) -> bool:
        return self.deleted_at is not None

    @property
    def live(self) -> bool:
        return not self.deleted and self.clock.now() < self.expires_at

    @property
    def token_hours(self) -> float:
        """The storage billed so far."""
        end = min(self.expires_at, self.deleted_at or self.clock.now())
        return self.tokens * max(0.0, end - self.created_at) / 3600

    def delete(self) -> None:
        if self.live:
            self.deleted_at = self.clock.now()


class State:
    """The vendors' side of the emulator."""

    def __init__(self, speed: float, window: int | None) -> None:
        self.clock = Clock(speed)
        self.window = window
        self.deployments: dict[str, str] = {}
        """Azure's deployment names and their models. A name that is not here is taken as the model."""
        self.report_cache_counts = True
        """Off, a compatible server caches but does not say so."""
        self.check_signatures = True
        """Off, reasoning that a real vendor signed is accepted."""
        self.token_scale = 1.0
        """Multiplies prompt sizes, to follow a real tokenizer."""
        self.caches: list[GeminiCache] = []
        self.entries = Entries(200_000)
        self.fingerprints: Recent[Fingerprint] = Recent(10_000)
        self.responses: Recent[StoredResponse] = Recent(16_000_000)
        """Weighed in tokens."""
        self.lineage: Recent[tuple[bytes, bytes]] = Recent(100_000)
        """For each prefix that reasoning is bound to: the prefix before it, and its last block."""
        self.routes: Recent[tuple[int, float]] = Recent(10_000)
        """OpenRouter's last upstream for a conversation or a model, and when it was used."""
