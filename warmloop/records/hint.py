"""The user's cache policy, and the hint that the workflow derives from it for each request."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from warmloop.records.base import Record

MAX_TTL_SECONDS = 7 * 86_400


def _lifetime(value: object) -> object:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if value in (None, "auto") or (number and 1 <= value <= MAX_TTL_SECONDS):  # type: ignore[operator]
        return value
    raise ValueError(f'a lifetime is None, "auto" or 1 to {MAX_TTL_SECONDS:,} seconds, not {value!r}')


class PromptCachePolicy(Record):
    """How an agent caches. `AgentConfig(prompt_cache=None)` sends no cache field at all."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    ttl_seconds: Annotated[int | Literal["auto"] | None, BeforeValidator(_lifetime)] = None
    """`None` is the vendor's lifetime, and `"auto"` lets the engine choose."""
    cache_history: bool = True
    """`False` caches the tools and the system prompt only."""
    key_salt: str = Field(default="", repr=False)
    """Separates tenants. It is never sent; a tag derived from it opens the system prompt."""
    keep_alive: bool = True
    """Renew the entry during a pause, for as long as that is cheaper than writing it again."""


class PromptCacheHint(Record):
    """What is stable in one request. A provider only translates it."""

    prefix_key: str
    """SHA-256, in hex, of model, system prompt, tools and salt."""
    breakpoints: tuple[str, ...]
    """`tools`, `system` and `message:<index>`, in prompt order."""
    ttl_seconds: int | None
    tenant: str = ""
    """A secret derived from the salt, for servers that partition their cache by one."""
    omit: tuple[str, ...] = ()
    """Cache fields that the endpoint has refused, by the name in `CacheRefused.field`."""
    stored: bool = False
    """Refer to an uploaded copy of the system prompt and tools, where the vendor has such caches."""

    @property
    def messages(self) -> tuple[int, ...]:
        """The indexes of the messages that end a stable prefix."""
        return tuple(int(point[8:]) for point in self.breakpoints if point.startswith("message:"))
