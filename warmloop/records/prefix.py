"""How runs that share a prefix coordinate: who writes it first, and who keeps its stored cache."""

from warmloop.records.base import Stored
from warmloop.records.model import StoredCache

WAIT_SECONDS = 4
"""The longest that a run waits for another to go first."""

RENEW_SECONDS = 15
"""How long the upload or extension of a stored cache may take before another worker takes over."""


class PrefixAsk(Stored):
    session: str
    ttl_seconds: float | None = None
    """Set to ask for a stored cache, and unset to ask who writes a cold prefix."""
    lost: str = ""


class Grant(Stored):
    lead: bool = False
    """The asker goes first, and must settle."""
    cache: StoredCache | None = None
    expires_at: float = 0
    """Of the cache or of the refusal."""
    refused: str = ""

    def serves(self, now: float, ttl_seconds: float) -> bool:
        """Whether it needs no renewal. A cache is extended once a quarter of its life is used."""
        return self.expires_at - now > (0.75 * ttl_seconds if self.cache else 0)


class PrefixOwner(Stored):
    """The input of the workflow that runs with one prefix coordinate through."""

    agent: str
    provider: str
    grant: Grant = Grant()
