"""How long to keep a prefix warm through a pause, and which lifetime to write it with.

Both answers minimise expected cost, with prices as multiples of the plain input price. What to expect comes
from a prior for each kind of wait plus the conversation's own pauses. docs/keep-alive.md has the method.
"""

import math
from bisect import bisect_right
from operator import add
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

# Of long pauses that end in real coding-agent traces, about half do so this many seconds past LONG_SECONDS.
# The power is how closely they keep to that: people vary more than tools. The traces have no approvals.
_ENDINGS: dict[Wait, tuple[int, float]] = {"tool": (240, 1.25), "turn": (720, 0.7)}
# The odds that a long pause never ends.
_ABANDON_ODDS = 0.25
# People leave a long conversation for a new one, so past this size those odds grow by this power.
_LARGE_TOKENS, _LARGE_POWER = 100_000, 0.75
# How long a long pause lasts differs little between conversations, so the prior counts as many of them.
_PRIOR_WEIGHT = 40
# How often one comes differs a lot, so that prior is weak: two of each kind in 150 pauses.
_PRIOR_LONG, _PRIOR_COUNT = 2, 150
# The share of a warm prefix that the next request reads. The rest is lost to compaction and edits.
_REUSE = 0.8
# The requests over which a longer lifetime must earn back its price, and the tokens that each one writes.
_HORIZON, _GROWTH_TOKENS = 75, 4_000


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


def ping_limit(
    traits: Traits, tier: Tier, prefix_tokens: int, wait: Wait, pauses: Pauses, uncached_tokens: int = 0
) -> int:
    """How many pings this pause may get. Together they never cost more than the rewrite they prevent.

    `uncached_tokens` follow the prefix in the request, and every ping pays for them in full.
    """
    if not tier.renews or tier.seconds <= MARGIN_SECONDS or prefix_tokens < max(traits.min_cache_tokens, 1):
        return 0
    ping, rewrite = _ping_price(traits, prefix_tokens, uncached_tokens), tier.write - traits.read
    if rewrite <= 0:
        return 0
    break_even = MAX_PINGS if ping * MAX_PINGS <= rewrite else int(rewrite / ping)
    if wait == "approval":
        # The run is sure to go on. Stopping at break-even costs at most twice the best choice in hindsight.
        return break_even
    costs = _costs(*_expected(tier, prefix_tokens, wait, pauses, _PRIOR_WEIGHT, break_even), ping, rewrite)
    return costs.index(min(costs))


def choose_tier(
    traits: Traits,
    prefix_tokens: int,
    pauses: Pauses,
    uncached_tokens: int = 0,
    *,
    conversation: bool,
    keep_alive: bool,
) -> Tier:
    """The cheapest lifetime for a prefix that is about to be written anyway. `traits.tiers` is not empty."""
    if conversation and not keep_alive and (hour := traits.tier(3_600)):
        # Without pings, half of all waits for a person outlast five minutes, and only a tenth an hour.
        return hour
    waits = [wait for wait in get_args(Wait) if conversation or wait != "turn"]
    ping, growth = _ping_price(traits, prefix_tokens, uncached_tokens), _HORIZON * _GROWTH_TOKENS

    def loss(tier: Tier, wait: Wait) -> float:
        limit = ping_limit(traits, tier, prefix_tokens, wait, pauses, uncached_tokens) if keep_alive else 0
        expected = _expected(tier, prefix_tokens, wait, pauses, _PRIOR_LONG, limit)
        return _costs(*expected, ping, tier.write - traits.read)[limit]

    def cost(tier: Tier) -> float:
        per_pause = sum(loss(tier, wait) for wait in waits) / (_PRIOR_COUNT + pauses.count)
        # All that the prompt gains is written at this price, but the average pause finds half of it there.
        return tier.write * (prefix_tokens + growth) + _HORIZON * per_pause * (prefix_tokens + growth / 2)

    return min(traits.tiers, key=cost)


def _ping_price(traits: Traits, prefix_tokens: int, uncached_tokens: int) -> float:
    return traits.read + (traits.ping_overhead_tokens + uncached_tokens) / max(prefix_tokens, 1)


def _expected(
    tier: Tier, prefix_tokens: int, wait: Wait, pauses: Pauses, prior_weight: int, pings: int
) -> tuple[list[float], float]:
    """How many pauses, the prior's and those seen, end too late for 0, 1, ... pings, and how many never."""
    seen = sorted(pauses.of(wait))
    ends = [tier.seconds + n * (tier.seconds - MARGIN_SECONDS) for n in range(pings + 1)]
    own = [len(seen) - bisect_right(seen, end) for end in ends]
    if wait not in _ENDINGS:
        return [*own], 0
    median, power = _ENDINGS[wait]
    odds = _ABANDON_ODDS * (max(prefix_tokens / _LARGE_TOKENS, 1) ** _LARGE_POWER if wait == "turn" else 1)
    ending = prior_weight / (1 + odds)
    prior = (ending / (1 + (max(end - LONG_SECONDS, 0) / median) ** power) for end in ends)
    return [*map(add, own, prior)], prior_weight - ending


def _costs(late: list[float], abandoned: float, ping: float, rewrite: float) -> list[float]:
    """What those pauses cost under each limit: the pings sent, plus a rewrite for any that end too late."""
    costs, sent = [], 0.0
    for count in late:
        costs.append(sent * ping + count * rewrite * _REUSE)
        sent += count + abandoned
    return costs
