"""How long to keep a prefix warm through a pause, and which lifetime to write it with.

Both answers minimise expected cost, in multiples of the prefix's plain input price. What to expect comes
from a prior for each kind of wait plus the conversation's own pauses. docs/keep-alive.md has the method.
"""

import math
from bisect import bisect_right
from typing import get_args

from warmloop.records.model import Tier, Traits
from warmloop.records.pauses import Pauses, Wait

MARGIN_SECONDS = 15
"""A ping is due this long before the entry ends."""
MAX_PINGS = 50
"""Ends a pause's pings even where reads are so cheap that break-even would not."""
LONG_SECONDS = 300
"""No vendor's lifetime is shorter, so a pause within this costs nothing."""
KEPT = 32
"""Long pauses remembered of each kind."""

# The share of long pauses still going after 5, 10, 20, ... 640 minutes in real coding-agent traces.
# It levels off because some never end. The traces have no approvals.
_STILL_WAITING: dict[Wait, tuple[float, ...]] = {
    "tool": (1.0, 0.55, 0.30, 0.23, 0.19, 0.18, 0.18, 0.18),
    "turn": (1.0, 0.80, 0.69, 0.61, 0.49, 0.42, 0.37, 0.36),
}
# How long a long pause lasts differs little between conversations, so the prior counts as many of them.
_PRIOR_WEIGHT: dict[Wait, int] = {"tool": 30, "turn": 40}
# How often one comes differs a lot, so that prior is weak: two of each kind in 120 pauses.
_PRIOR_LONG, _PRIOR_COUNT = 2, 120
# The share of a warm prefix that the next request reads. The rest is lost to compaction and edits.
_REUSE = 0.9
# The requests over which a longer lifetime must earn back its price.
_HORIZON = 50


def observe(pauses: Pauses, wait: Wait, seconds: float) -> Pauses:
    """Add a pause that has ended, timed from the start of one request to the start of the next."""
    count = pauses.count + 1
    if seconds <= LONG_SECONDS:
        return pauses.model_copy(update={"count": count})
    long = (*pauses.of(wait), math.ceil(seconds))
    if len(long) > KEPT:
        # A forgotten pause takes its share of the count along, or long pauses would seem ever rarer.
        count -= count // len(long)
    return pauses.model_copy(update={"count": count, wait: long[-KEPT:]})


def ping_limit(traits: Traits, tier: Tier, prefix_tokens: int, wait: Wait, pauses: Pauses) -> int:
    """How many pings this pause may get. Together they never cost more than the rewrite they prevent."""
    if not tier.renews or tier.seconds <= MARGIN_SECONDS or prefix_tokens < max(traits.min_cache_tokens, 1):
        return 0
    ping, rewrite = _ping_price(traits, prefix_tokens), tier.write - traits.read
    if rewrite <= 0:
        return 0
    break_even = MAX_PINGS if ping * MAX_PINGS <= rewrite else int(rewrite / ping)
    if wait == "approval":
        # The run is sure to go on. Stopping at break-even costs at most twice the best choice in hindsight.
        return break_even
    waiting = _waiting(tier, wait, pauses, _PRIOR_WEIGHT[wait], break_even)
    costs = _costs(waiting, ping, rewrite)
    return costs.index(min(costs))


def choose_tier(
    traits: Traits, prefix_tokens: int, pauses: Pauses, *, conversation: bool, keep_alive: bool
) -> Tier:
    """The cheapest lifetime for a prefix that is about to be written anyway. `traits.tiers` is not empty."""
    if conversation and not keep_alive and (hour := traits.tier(3_600)):
        # Without pings, half of all waits for a person outlast five minutes, and only a tenth an hour.
        return hour
    waits = [wait for wait in get_args(Wait) if conversation or wait != "turn"]
    ping = _ping_price(traits, prefix_tokens)

    def loss(tier: Tier, wait: Wait) -> float:
        limit = ping_limit(traits, tier, prefix_tokens, wait, pauses) if keep_alive else 0
        return _costs(_waiting(tier, wait, pauses, _PRIOR_LONG, limit), ping, tier.write - traits.read)[limit]

    def cost(tier: Tier) -> float:
        per_pause = sum(loss(tier, wait) for wait in waits) / (_PRIOR_COUNT + pauses.count)
        return tier.write + _HORIZON * per_pause

    return min(traits.tiers, key=cost)


def _ping_price(traits: Traits, prefix_tokens: int) -> float:
    return traits.read + traits.ping_overhead_tokens / max(prefix_tokens, 1)


def _waiting(tier: Tier, wait: Wait, pauses: Pauses, prior_weight: int, pings: int) -> list[float]:
    """How many of the prior's and the conversation's pauses outlast the entry after 0, 1, ... pings."""
    seen = sorted(pauses.of(wait))
    ends = (tier.seconds + n * (tier.seconds - MARGIN_SECONDS) for n in range(pings + 1))
    return [prior_weight * _prior(wait, end) + len(seen) - bisect_right(seen, end) for end in ends]


def _prior(wait: Wait, seconds: int) -> float:
    shares = _STILL_WAITING.get(wait, (0.0,))
    doublings = math.log2(max(seconds / LONG_SECONDS, 1))
    index = int(doublings)
    if index >= len(shares) - 1:
        return shares[-1]
    return shares[index] + (shares[index + 1] - shares[index]) * (doublings - index)


def _costs(waiting: list[float], ping: float, rewrite: float) -> list[float]:
    """What those pauses cost under each limit: the pings sent, plus a rewrite for any that outlast them."""
    costs, sent = [], 0.0
    for count in waiting:
        costs.append(sent * ping + count * rewrite * _REUSE)
        sent += count
    return costs
