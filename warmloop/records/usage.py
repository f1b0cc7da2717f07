"""Tokens and dollars."""

from typing import Any

from pydantic import ConfigDict, NonNegativeFloat, SerializerFunctionWrapHandler, model_serializer

from warmloop.records.base import Record

_ALWAYS_SHOWN = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")


class Usage(Record):
    input_tokens: int = 0
    """The whole prompt. Reads and writes are parts of it, and never overlap."""
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_creation_long_input_tokens: int = 0
    """The part of the write that went to the vendor's long lifetime."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """A part of the output."""
    cost_usd: float | None = None
    """`None` when a price is unknown."""
    saved_usd: float | None = None
    """What the same calls would have cost with no cache, less `cost_usd`. A first write is negative."""

    @property
    def cached_input_tokens(self) -> int:
        """Read or written: what a call leaves in the cache."""
        return self.cache_read_input_tokens + self.cache_creation_input_tokens

    @property
    def uncached_input_tokens(self) -> int:
        return self.input_tokens - self.cached_input_tokens

    @property
    def hit_rate(self) -> float:
        return self.cache_read_input_tokens / self.input_tokens if self.input_tokens else 0.0

    def __add__(self, other: "Usage") -> "Usage":
        # No tokens and no price is nothing at all, and must not make a known total unknown.
        if self._nothing or other._nothing:
            return other if self._nothing else self
        theirs = vars(other)
        return Usage(
            **{
                name: None if mine is None or theirs[name] is None else round(mine + theirs[name], 10)
                for name, mine in vars(self).items()
            }
        )

    @property
    def _nothing(self) -> bool:
        return self.cost_usd is None and not (self.input_tokens or self.output_tokens)

    @model_serializer(mode="wrap")
    def _show_counters(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # A zero read is what someone looking at history most needs to see.
        return {name: getattr(self, name) for name in _ALWAYS_SHOWN} | dict(handler(self))


class Prices(Record):
    """Private prices, in dollars per million tokens. They replace the public ones."""

    model_config = ConfigDict(extra="forbid")

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    """A cache price that is left out keeps the model's usual ratio to `input`."""
    cache_write: NonNegativeFloat | None = None
    cache_write_long: NonNegativeFloat | None = None
    storage_per_hour: NonNegativeFloat | None = None


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"{'-' if amount < -0.00005 else ''}${abs(amount):,.4f}"
