"""The part of a built-in provider that is the same for every vendor."""

import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx2

from warmloop.providers import pricing
from warmloop.providers.base import Bill, LLMProvider, Reply, Request, Started
from warmloop.providers.connection import NO_KEY, Clients
from warmloop.providers.errors import ProviderError, TransientError, UnusableReply
from warmloop.providers.failures import Failure
from warmloop.providers.models import Model, lookup
from warmloop.providers.reading import Call, Reader
from warmloop.providers.wire import Json
from warmloop.records.base import clean, digest
from warmloop.records.hint import PromptCacheHint
from warmloop.records.model import Settings, Tier, Traits
from warmloop.records.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_MAX_ERROR_CHARS = 2_000
# Shorter values, such as "true" in a header, are no secrets, and scrubbing them would garble messages.
_MIN_SECRET_CHARS = 8


class RemoteProvider(LLMProvider):
    """A subclass builds the request, sends it through the vendor's SDK and reads the events."""

    _seller: str | None = None
    """The vendor's name in genai-prices."""
    _transport_errors: tuple[type[Exception], ...] = (httpx2.RequestError, OSError)
    _clients: Clients[Any]

    @abstractmethod
    def _build(self, request: Request, hint: PromptCacheHint | None, stream: bool) -> Reader:
        """A reader, whose `call` is the request to send."""

    @abstractmethod
    def _send(self, call: Call) -> AsyncGenerator[Json, None]:
        """The events of the response. An error status is raised as a `Failure`."""

    @abstractmethod
    def _credentials(self, client: Any) -> Iterable[object]:
        """The keys, tokens and header values that a client holds now."""

    def _identify(self, url: object, *identity: object) -> None:
        self._url = str(url)
        self.account = digest(self.name, self._url, *map(str, identity))

    def _model(self, settings: Settings) -> Model:
        return lookup(settings.model_family or settings.model)

    def _listing(self, settings: Settings) -> "ModelInfo | None":
        return pricing.listing(settings.model_family or settings.model.removeprefix("models/"), self._seller)

    def _events(
        self, reader: Reader, request: Request, hint: PromptCacheHint | None
    ) -> AsyncGenerator[Json, None]:
        """Overridden where one call can take more than one request."""
        return self._send(reader.call)

    async def create(self, request: Request, *, cache: PromptCacheHint | None = None) -> Reply:
        *_, reply = [event async for event in self._exchange(request, cache, stream=False)]
        assert isinstance(reply, Reply)
        return reply

    def stream(
        self, request: Request, *, cache: PromptCacheHint | None = None
    ) -> AsyncGenerator[Started | str | Reply, None]:
        # A ping has nothing to stream, and Anthropic refuses to stream one.
        return self._exchange(request, cache, stream=not request.ping)

    def preview(self, request: Request, hint: PromptCacheHint | None) -> bytes:
        """The body that `stream` would send."""
        return self._build(request, hint, not request.ping).call.body

    async def _exchange(
        self, request: Request, hint: PromptCacheHint | None, *, stream: bool
    ) -> AsyncGenerator[Started | str | Reply, None]:
        reader = self._build(request, hint, stream)
        started = False
        with self._classified(reader, hint.tenant if hint else ""):
            async with aclosing(self._events(reader, request, hint)) as events:
                async for event in events:
                    text = reader.feed(event)
                    if reader.began and not started:
                        started = True
                        yield Started(reader.usage())
                    if text:
                        yield clean(text)
            reply = reader.reply()
        yield reply

    @contextmanager
    def _classified(self, reader: Reader | None = None, tenant: str = "") -> Iterator[None]:
        """Raise the engine's classes, scrubbed and with no cause attached, since they reach history."""
        try:
            yield
            return
        except Failure as failure:
            error = failure.classify(reader.call.fields if reader else ())
        except ProviderError as raised:
            error = raised
        except self._transport_errors as lost:
            cause = lost.__cause__ or lost
            error = TransientError(f"The connection failed: {type(cause).__name__} {cause}".rstrip())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as odd:
            error = UnusableReply(
                f"The response is not in this protocol's format: {type(odd).__name__} {odd}"
            )
        text = f"{self.name}: {error}"
        for secret in sorted(filter(None, (*self.secrets(), tenant)), key=len, reverse=True):
            text = text.replace(secret, "[secret]")
        error.args = (clean(text[:_MAX_ERROR_CHARS]),)
        error.usage = reader.usage() if reader and reader.counts else None
        raise error from None

    def secrets(self) -> Sequence[str]:
        url = urlsplit(self._url)
        held = [value for client in self._clients.all() for value in self._credentials(client)]
        held += [unquote(url.password or ""), *(value for _, value in parse_qsl(url.query))]
        # A server echoes a token without its scheme.
        values = {re.sub(r"^(Bearer|Basic) ", "", value) for value in held if isinstance(value, str)}
        return sorted(value for value in values - {NO_KEY} if len(value) >= _MIN_SECRET_CHARS)

    def traits(self, settings: Settings) -> Traits:
        model, listed = self._model(settings), self._listing(settings)
        tiers, read = model.tiers, model.read
        price = pricing.rates(model, listed, settings.prices, 0)
        if price and price.input:
            read = round(price.read / price.input, 6)
            tiers = tuple(
                tier.model_copy(update={"write": round(write / price.input, 6)})
                for tier, write in zip(tiers, (price.write, price.write_long), strict=False)
            )
        pinged = self._ping_output(settings)
        output_price = price.output / price.input if price and price.input else 5.0
        return Traits(
            context_window=model.window or (listed.context_window if listed else None),
            default_output_tokens=model.default_output,
            max_output_tokens=model.max_output,
            input_price=price.input if price else None,
            read=read,
            tiers=tiers if pinged is not None else without_renewal(tiers),
            min_cache_tokens=model.min_tokens,
            slack_tokens=model.slack,
            ping_overhead_tokens=round((pinged or 0) * output_price),
            readable_on_start=bool(tiers) and model.caching in ("cache_control", "breakpoint"),
            stores_prefix=model.caching == "stored",
            transient_tail=model.transient_tail,
            unasked_caching=model.caching != "cache_control",
        )

    def _ping_output(self, settings: Settings) -> int | None:
        """The most output tokens that a ping may be billed, or `None` where no ping is safe."""
        return None

    def bill(self, settings: Settings, usage: Usage) -> Bill:
        price = pricing.rates(
            self._model(settings), self._listing(settings), settings.prices, usage.input_tokens
        )
        return pricing.bill(usage, price, private=settings.prices is not None)

    async def aclose(self) -> None:
        await self._clients.release()


def without_renewal(tiers: Iterable[Tier]) -> tuple[Tier, ...]:
    return tuple(Tier(seconds=tier.seconds, write=tier.write) for tier in tiers)


class Fields:
    """Decides which cache fields one request carries, and remembers them."""

    def __init__(self, hint: PromptCacheHint | None, tiers: tuple[Tier, ...]) -> None:
        self._hint = hint
        self._tiers = tiers
        self.carried: tuple[str, ...] = ()
        self.long = False

    def take(self, name: str) -> bool:
        """Whether the field may be sent. If so the caller must send it."""
        parent = name.partition(".")[0]
        if self._hint is None or name in self._hint.omit or parent in self._hint.omit:
            return False
        self.carried = tuple(dict.fromkeys((*self.carried, parent, name)))
        return True

    def take_long(self, name: str) -> bool:
        """Whether the field that asks for the long lifetime is wanted and may be sent."""
        ttl = self._hint.ttl_seconds if self._hint else None
        self.long = len(self._tiers) > 1 and (ttl or 0) >= self._tiers[-1].seconds and self.take(name)
        return self.long

    def call(self, path: str, body: bytes, stream: bool, *, unasked: bool) -> Call:
        cached = self._tiers and (unasked or "cache_control" in self.carried)
        lifetime = self._tiers[-1 if self.long else 0].seconds if cached else None
        long = self.long and self._tiers[-1].write > self._tiers[0].write
        return Call(path=path, body=body, stream=stream, fields=self.carried, lifetime=lifetime, long=long)
