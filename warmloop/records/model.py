"""What is pinned about a model when a run starts: how it is called and how its cache behaves."""

from warmloop.records.base import Record
from warmloop.records.usage import Prices


class ToolSpec(Record):
    name: str
    description: str
    parameters: str
    """JSON Schema as text, so that no converter reorders it."""


class Settings(Record):
    """Everything but the prompt that shapes a request's bytes. Keys, headers and URLs are not here."""

    provider: str
    model: str
    model_family: str = ""
    """The model behind a deployment name or alias, which decides its cache fields and price."""
    max_output_tokens: int | None = None
    reasoning_effort: str = ""
    extra_body: str = ""
    """A JSON object as text, merged into each request."""
    output_schema: str = ""
    """The JSON Schema of the answer, as text."""
    chain_responses: bool = False
    key_shards: int = 1
    prices: Prices | None = None


class Tier(Record):
    """One cache lifetime that a vendor sells."""

    seconds: int
    write: float
    """The price of a write, as a multiple of the plain input price."""
    renews: bool = False
    """The vendor documents that a read restarts this lifetime, and the provider can send a ping."""


class Traits(Record):
    """What the engine may assume about a model on an endpoint. The defaults are safe for any model."""

    context_window: int | None = None
    default_output_tokens: int | None = None
    """The output limit when the user sets none."""
    max_output_tokens: int | None = None
    input_price: float | None = None
    """Dollars per million plain input tokens for a short prompt. `None` when the model has no known price."""
    read: float = 1.0
    """The price of a cache read, as a multiple of the plain input price."""
    tiers: tuple[Tier, ...] = ()
    """The default lifetime first. Empty when the vendor states none."""
    min_cache_tokens: int = 0
    slack_tokens: int = 0
    """How far a healthy read may fall short of the previous prompt, through the vendor's rounding."""
    ping_overhead_tokens: int = 0
    """What a ping costs beyond its read, in plain input tokens, where it cannot be sent without output."""
    readable_on_start: bool = False
    """A shared prefix is billed as a write until one response has begun, so cold runs should take turns."""
    stores_prefix: bool = False
    """The provider can upload the system prompt and tools as a named cache."""
    transient_tail: bool = False
    """Text after the last breakpoint can be left out of the next request at no loss."""
    unasked_caching: bool = False
    """The vendor caches even when no cache field is sent."""

    def tier(self, ttl_seconds: int | None) -> Tier | None:
        """The longest lifetime that was asked for in full, since a longer one costs more to write."""
        if not self.tiers:
            return None
        return max(
            (t for t in self.tiers if t.seconds <= (ttl_seconds or 0)), key=_length, default=self.tiers[0]
        )


def _length(tier: Tier) -> int:
    return tier.seconds


class StoredCache(Record):
    """A system prompt and tools that were uploaded to a vendor."""

    name: str
    tokens: int
