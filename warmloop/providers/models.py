"""The one table of what each model supports. Prices are in `pricing`."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from warmloop.records.model import Tier


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """The defaults are the safe entry for a model that nobody knows."""

    vendor: Literal["", "anthropic", "openai", "gemini"] = ""
    window: int | None = None
    default_output: int = 8_192
    max_output: int | None = None
    caching: Literal["", "cache_control", "breakpoint", "retention", "key", "stored"] = ""
    """Markers of either style, a routing key with or without a retention field, or an uploaded prefix."""
    tiers: tuple[Tier, ...] = ()
    read: float = 1.0
    """The usual price of a read as a multiple of plain input, for when no price is published."""
    min_tokens: int = 0
    slack: int = 0
    transient_tail: bool = False
    storage_per_hour: float | None = None
    """Dollars per million tokens in an uploaded prefix."""
    thinking_budget: bool = False
    """Thinking takes a number of tokens, not an effort."""
    wants_reasoning: bool = False
    """Every assistant message must carry `reasoning_content`."""
    json_schema: bool = True
    azure_in_memory: bool = False
    """Azure keeps entries for minutes only, unless retention is asked for."""


CLAUDE_TIERS = (Tier(seconds=300, write=1.25, renews=True), Tier(seconds=3_600, write=2.0, renews=True))
IN_MEMORY = Tier(seconds=300, write=1.0)
# Retention "24h" costs nothing, and its entries usually last about half an hour.
RETAINED = Tier(seconds=1_800, write=1.0)
# A read restarts the 30 minutes but not the 12 hours.
_GPT_TIERS = (Tier(seconds=1_800, write=1.25, renews=True), Tier(seconds=43_200, write=2.5))

_ANY_CLAUDE = Model(
    vendor="anthropic", caching="cache_control", tiers=CLAUDE_TIERS, read=0.1, min_tokens=1_024, slack=8
)
# From 5.1 on, thinking is signed together with its prefix, so nothing that was sent may be left out.
_BOUND = replace(_ANY_CLAUDE, window=1_000_000, default_output=32_000, max_output=128_000, min_tokens=512)
_UNBOUND = replace(_BOUND, transient_tail=True)
_CLAUDE_4 = replace(
    _UNBOUND, window=200_000, default_output=16_000, max_output=64_000, min_tokens=1_024, thinking_budget=True
)

_ANY_GPT = Model(vendor="openai", caching="key", default_output=16_000, read=0.1, min_tokens=1_024, slack=128)
_GPT_4 = replace(_ANY_GPT, tiers=(IN_MEMORY,), transient_tail=True)
_GPT_5 = replace(_GPT_4, caching="retention", tiers=(RETAINED,), default_output=32_000, max_output=128_000)
# The implicit breakpoint lands after a tail, so the next request would miss without it.
_GPT_5_6 = replace(
    _GPT_5, caching="breakpoint", tiers=_GPT_TIERS, window=1_050_000, slack=16, transient_tail=False
)

# Implicit hits stop up to 2,050 tokens short of the previous prompt.
_ANY_GEMINI = Model(vendor="gemini", read=0.1, min_tokens=4_096, slack=2_050)
_GEMINI_4 = replace(_ANY_GEMINI, window=1_048_576, default_output=32_000, read=0.05)
_GEMINI_3 = replace(
    _GEMINI_4, max_output=65_536, read=0.1, caching="stored", storage_per_hour=1.0, transient_tail=True
)

# The first pattern that matches the start of a bare id wins. Dots in versions are written as dashes.
_TABLE = {
    r"claude-(fable|mythos)-5-[12]\b": replace(_BOUND, read=0.025),
    r"claude-(opus|sonnet)-5-[56]\b": replace(_BOUND, read=0.05),
    r"claude-haiku-5-5\b": _BOUND,
    r"claude-(fable|mythos|opus)-5\b(?!-\d\b)": _UNBOUND,
    r"claude-(sonnet-5\b(?!-\d\b)|sonnet-4-6|opus-4-8)": replace(_UNBOUND, min_tokens=1_024),
    r"claude-opus-4-7": replace(_UNBOUND, min_tokens=2_048),
    r"claude-opus-4-6": replace(_UNBOUND, min_tokens=4_096),
    r"claude-(opus|haiku)-4-5": replace(_CLAUDE_4, min_tokens=4_096),
    r"claude-sonnet-4\b": _CLAUDE_4,
    r"claude-opus-4\b": replace(_CLAUDE_4, max_output=32_000),
    r"claude-": _ANY_CLAUDE,
    r"gpt-6-[1-3]\b": replace(_GPT_5_6, read=0.05),
    r"gpt-(5-6|6)\b": _GPT_5_6,
    r"gpt-5-5\b": replace(_GPT_5, min_tokens=2_048, slack=2_048),
    r"gpt-5\b": replace(_GPT_5, azure_in_memory=True),
    r"gpt-4-1\b": replace(_GPT_5, default_output=16_000, max_output=32_768, read=0.25, azure_in_memory=True),
    r"gpt-4o\b": replace(_GPT_4, max_output=16_384, read=0.5),
    r"gpt-(?!oss)|o\d\b": _ANY_GPT,
    r"gemini-4\b": _GEMINI_4,
    r"gemini-3(-1)?-pro": replace(_GEMINI_3, storage_per_hour=4.5),
    r"gemini-3\b": _GEMINI_3,
    r"gemini-2-5\b": replace(_GEMINI_3, min_tokens=2_048, thinking_budget=True),
    r"gemini-": _ANY_GEMINI,
    r"deepseek-(flash|v4|chat|reasoner)": Model(wants_reasoning=True, json_schema=False, slack=128),
    r"qwen[\d-]*-(coder-)?(max|plus|flash)": Model(
        caching="cache_control", tiers=(Tier(seconds=300, write=1.25),), min_tokens=1_024
    ),
}


@lru_cache(maxsize=1_024)
def lookup(model: str) -> Model:
    """The entry for an id as any platform spells it, such as `anthropic/claude-sonnet-5.5`."""
    bare = model.lower().rpartition("/")[2].rpartition("anthropic.")[2].removeprefix("ft:").replace(".", "-")
    return next((entry for pattern, entry in _TABLE.items() if re.match(pattern, bare)), Model())
