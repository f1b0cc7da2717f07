"""How long to keep a prefix warm through a pause, and which lifetime to write it with."""

from warmloop.records.model import Tier, Traits
from warmloop.records.pauses import Pauses, Wait

MARGIN_SECONDS = 15
"""A ping is due this long before the entry ends."""


def observe(pauses: Pauses, wait: Wait, seconds: float) -> Pauses:
    """Add a pause that has ended, timed from the start of one request to the start of the next."""
    return pauses.model_copy(update={wait: (*getattr(pauses, wait), round(seconds))[-16:]})


def ping_limit(traits: Traits, tier: Tier, prefix_tokens: int, wait: Wait, pauses: Pauses) -> int:
    """How many pings this pause may get."""
    if not tier.renews or prefix_tokens < max(traits.min_cache_tokens, 1):
        return 0
    ping = max(traits.read + traits.ping_overhead_tokens / prefix_tokens, 0.01)
    break_even = max(int((tier.write - traits.read) / ping), 0)
    return break_even // 3 if wait == "turn" else break_even


def choose_tier(
    traits: Traits, prefix_tokens: int, pauses: Pauses, *, conversation: bool, keep_alive: bool
) -> Tier:
    """The lifetime for a prefix that is about to be written anyway."""
    return traits.tiers[-1 if conversation and not keep_alive else 0]
