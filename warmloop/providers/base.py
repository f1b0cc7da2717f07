"""The contract between the engine and a provider."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from warmloop.providers import pricing
from warmloop.providers.models import lookup
from warmloop.providers.pricing import Bill as Bill
from warmloop.records.calls import Stop as Stop
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Message
from warmloop.records.model import Settings, StoredCache, ToolSpec, Traits
from warmloop.records.usage import Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One model call. Equal requests with equal hints must give equal bytes."""

    settings: Settings
    system: str = ""
    """The whole system prompt, with the tenant's tag if there is one."""
    tools: Sequence[ToolSpec] = ()
    messages: Sequence[Message] = ()
    tail: str = ""
    """User text for this request only, which goes after the last breakpoint."""
    session: str = ""
    """An opaque id that is stable for a conversation and its forks, for routing and shards."""
    stored_cache: str = ""
    """The name of an uploaded cache that holds `system` and `tools`."""
    ping: bool = False
    """Touch the same cache entries as this request would, with the least output the vendor allows."""
    forbid_tools: bool = False
    """Keep the tools in the prompt but allow no call."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    message: Message
    stop: Stop = "end"
    """Only `end` is an answer and only `tool_use` runs calls.

    `pause` asks for the request again with this message appended. `length` and `overflow` mean that the
    output was cut, by its limit or by the context window.
    """
    detail: str = ""
    """The vendor's own words for an unusual stop."""
    usage: Usage = field(default_factory=Usage)
    """`cost_usd` is set only where the vendor states it."""
    cache_reported: bool = True
    """`False` when the server gave no cache counts, which is not the same as a miss."""
    cache_fields: tuple[str, ...] = ()
    """The cache fields that the request carried."""
    lifetime_seconds: int | None = None
    """The lifetime that was really asked of the vendor, or its known default."""
    diagnostic: str = ""
    """The vendor's own reason for a miss, or for dropping reasoning."""
    served_by: str = ""
    """The upstream behind a router."""


@dataclass(frozen=True, slots=True)
class Started:
    """The response has begun, so its cache entries are readable. `usage` is what is known to be billed."""

    usage: Usage = field(default_factory=Usage)


class LLMProvider(ABC):
    """Translates requests for one vendor. Subclass it and write `create`; the rest is optional.

    `create` and `stream` may leave out the `cache` keyword. They raise the classes in
    `warmloop.providers.errors`, and never retry: Temporal does.
    """

    name: str = "custom"
    default_model: str = ""
    default_ttl_seconds: int | None = None
    """The lifetime to pin when the policy sets none."""
    account: str = ""
    """An opaque digest of endpoint and credentials. Providers that share it share caches and refusals."""

    @abstractmethod
    async def create(self, request: Request, *, cache: PromptCacheHint | None = None) -> Reply:
        """Send the request and return the whole reply."""

    def stream(
        self, request: Request, *, cache: PromptCacheHint | None = None
    ) -> AsyncIterator[Started | str | Reply]:
        """Yield `Started`, then text as it comes, then the `Reply`. If overridden, the engine uses it."""
        raise NotImplementedError

    def traits(self, settings: Settings) -> Traits:
        """What the engine may assume. It is read once and pinned."""
        return Traits(input_price=settings.prices.input if settings.prices else None)

    def bill(self, settings: Settings, usage: Usage) -> Bill:
        """Price one call. By default only `AgentConfig.prices` gives a price."""
        rates = pricing.rates(lookup(settings.model), None, settings.prices, usage.input_tokens)
        return pricing.bill(usage, rates, private=True)

    def secrets(self) -> Sequence[str]:
        """Values to scrub from error text."""
        return ()

    async def aclose(self) -> None:  # noqa: B027
        """Release connections. The provider must work again afterwards, on any event loop."""


class PrefixStore(ABC):
    """What a provider with `Traits.stores_prefix` also implements. The engine decides when to call it."""

    @abstractmethod
    async def store_prefix(self, request: Request, label: str, ttl_seconds: int) -> StoredCache:
        """Upload `system` and `tools`, or adopt and extend the live cache that has this label.

        Raises `CacheRefused` when the prefix is too small or the model or account has no such caches.
        """

    @abstractmethod
    async def extend_prefix(self, name: str, ttl_seconds: int) -> None:
        """Make the cache end this long from now. Raises `CacheLost` when it is gone."""

    @abstractmethod
    async def delete_prefix(self, name: str) -> None:
        """Delete the cache. One that is already gone is no error."""

    @abstractmethod
    def storage_cost(self, settings: Settings, tokens: int, seconds: float, *, created: bool) -> float | None:
        """Dollars for keeping this many tokens this long, with the upload if the vendor bills it."""
