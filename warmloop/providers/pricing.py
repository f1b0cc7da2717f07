"""Dollars from tokens. Public prices come from genai-prices, which is imported on first use."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from warmloop.providers.models import Model
from warmloop.records.usage import Prices, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo


@dataclass(frozen=True, slots=True)
class Bill:
    usage: Usage
    """The same counts, with `cost_usd` and `saved_usd` where they are known."""
    input_price: float | None = None
    """Dollars per million plain input tokens at this prompt's size."""


class Rates(NamedTuple):
    """Dollars per million tokens."""

    input: float
    output: float
    read: float
    write: float
    write_long: float


@lru_cache(maxsize=1_024)
def listing(model: str, seller: str | None, url: str | None = None) -> "ModelInfo | None":
    """A model's public entry, at a seller that is named or else known by its URL."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, seller, url)[1]
    except LookupError:
        return None


def rates(model: Model, listed: "ModelInfo | None", private: Prices | None, prompt: int) -> Rates | None:
    """The prices for a prompt of this size, or `None` when they are unknown."""
    public = _public(model, listed, prompt) if listed else None
    if private is None:
        return public
    usual = public if public and public.input else _fill(model, 1.0, 0.0, None, None, None)
    scale = private.input / usual.input
    return Rates(
        private.input,
        private.output,
        _first(private.cache_read, usual.read * scale),
        _first(private.cache_write, usual.write * scale),
        _first(private.cache_write_long, usual.write_long * scale),
    )


def bill(usage: Usage, price: Rates | None, *, private: bool) -> Bill:
    """The vendor's own figure stands, unless the prices are private."""
    if price is None:
        return Bill(usage)
    prompt = max(usage.input_tokens, 0)
    read = max(min(usage.cache_read_input_tokens, prompt), 0)
    written = max(min(usage.cache_creation_input_tokens, prompt - read), 0)
    long = max(min(usage.cache_creation_long_input_tokens, written), 0)
    cached = read * price.read + (written - long) * price.write + long * price.write_long
    saved = (read + written) * price.input - cached
    cost = (prompt * price.input - saved + max(usage.output_tokens, 0) * price.output) / 1e6
    if usage.cost_usd is not None and not private:
        cost = usage.cost_usd
    dollars = {"cost_usd": round(cost, 10), "saved_usd": round(saved / 1e6, 10)}
    return Bill(usage.model_copy(update=dollars), price.input)


def _public(model: Model, listed: "ModelInfo", prompt: int) -> Rates | None:
    prices = vars(listed.get_prices(datetime.now(UTC)))
    plain, output, read, write, long = (
        _at_size(prices.get(f"{unit}_mtok"), prompt)
        for unit in ("input", "output", "cache_read", "cache_write", "cache_write_1h")
    )
    return None if plain is None or output is None else _fill(model, plain, output, read, write, long)


def _fill(
    model: Model, plain: float, output: float, read: float | None, write: float | None, long: float | None
) -> Rates:
    """A missing price comes from the model's ratios: genai-prices has none for OpenAI's 12-hour write."""
    write = _first(write, plain * model.tiers[0].write if model.tiers else plain)
    long = _first(long, plain * model.tiers[-1].write if model.tiers else write)
    return Rates(plain, output, _first(read, plain * model.read), write, long)


def _at_size(price: Any, prompt: int) -> float | None:
    if hasattr(price, "tiers"):
        price = next((tier.price for tier in reversed(price.tiers) if prompt > tier.start), price.base)
    return None if price is None else float(price)


def _first(stated: float | None, otherwise: float) -> float:
    return otherwise if stated is None else stated
