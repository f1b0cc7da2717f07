import random

import pytest

from warmloop.cache.planner import KEPT, MARGIN_SECONDS, MAX_PINGS, choose_tier, observe, ping_limit
from warmloop.records.model import Tier, Traits
from warmloop.records.pauses import Pauses

FIVE_MINUTES = Tier(seconds=300, write=1.25, renews=True)
ONE_HOUR = Tier(seconds=3600, write=2.0, renews=True)
HALF_HOUR = Tier(seconds=1800, write=1.25, renews=True)
HALF_DAY = Tier(seconds=43_200, write=2.5)
READS = (0.1, 0.05, 0.025)
WAITS = ("tool", "approval", "turn")


def traits(read=0.1, tiers=(FIVE_MINUTES, ONE_HOUR), **fields):
    return Traits(read=read, tiers=tiers, **fields)


def seen(wait, *seconds):
    pauses = Pauses()
    for pause in seconds:
        pauses = observe(pauses, wait, pause)
    return pauses


def warm_seconds(wait, pauses, read=0.1, tier=FIVE_MINUTES):
    pings = ping_limit(traits(read), tier, 100_000, wait, pauses)
    return tier.seconds + pings * (tier.seconds - MARGIN_SECONDS)


def auto(pauses, model=None, conversation=True, keep_alive=True):
    return choose_tier(model or traits(), 50_000, pauses, conversation=conversation, keep_alive=keep_alive)


def random_cases():
    rng = random.Random(1)
    for _ in range(500):
        wait, usual = rng.choice(WAITS), 10 ** rng.uniform(1, 5)
        pauses = seen(wait, *(usual * rng.uniform(0.5, 2) for _ in range(rng.choice([0, 3, 40]))))
        model = traits(10 ** rng.uniform(-3, 0.3), ping_overhead_tokens=rng.choice([0, 100, 5000]))
        tier = rng.choice([FIVE_MINUTES, ONE_HOUR, HALF_HOUR])
        yield model, tier, int(10 ** rng.uniform(2, 6)), wait, pauses


def test_a_pause_never_costs_more_in_pings_than_the_rewrite():
    limits = set()
    for model, tier, tokens, wait, pauses in random_cases():
        for uncached in (0, 3_000):
            limit = ping_limit(model, tier, tokens, wait, pauses, uncached)
            spent = limit * (tokens * model.read + model.ping_overhead_tokens + uncached)
            assert spent <= max(tokens * (tier.write - model.read), 0) + 1e-6
            limits.add(limit)
    assert (min(limits), max(limits)) == (0, MAX_PINGS)


def test_cheaper_pings_and_dearer_rewrites_never_mean_fewer_pings():
    for model, tier, tokens, wait, pauses in random_cases():
        limit = ping_limit(model, tier, tokens, wait, pauses)
        cheaper = model.model_copy(update={"read": model.read * 0.7})
        dearer = tier.model_copy(update={"write": tier.write * 1.3})
        assert ping_limit(cheaper, tier, tokens, wait, pauses) >= limit
        assert ping_limit(model, dearer, tokens, wait, pauses) >= limit
        if wait != "turn" or tokens <= 50_000:
            assert ping_limit(model, tier, tokens * 2, wait, pauses) >= limit


def test_a_very_long_conversation_is_waited_for_less_but_its_tools_are_not():
    def limits(wait):
        sizes = (2_000, 100_000, 400_000, 900_000)
        return [ping_limit(traits(0.025), FIVE_MINUTES, tokens, wait, Pauses()) for tokens in sizes]

    assert limits("turn") == [10, 10, 6, 4]
    assert limits("tool") == [8, 8, 8, 8]


@pytest.mark.parametrize(
    ("model", "tier", "tokens"),
    [
        (traits(), HALF_DAY, 100_000),
        (traits(min_cache_tokens=1024), FIVE_MINUTES, 1023),
        (traits(), FIVE_MINUTES, 0),
        (traits(ping_overhead_tokens=3000), FIVE_MINUTES, 2000),
        (traits(read=1.0), Tier(seconds=300, write=1.0, renews=True), 100_000),
        (traits(), Tier(seconds=MARGIN_SECONDS, write=1.25, renews=True), 100_000),
    ],
    ids=["no renewal", "under the minimum", "empty", "costly ping", "no discount", "no time"],
)
def test_no_ping_is_sent_where_it_cannot_pay(model, tier, tokens):
    assert [ping_limit(model, tier, tokens, wait, Pauses()) for wait in WAITS] == [0, 0, 0]


def test_free_reads_still_stop():
    assert ping_limit(traits(read=0), FIVE_MINUTES, 100_000, "approval", Pauses()) == MAX_PINGS


@pytest.mark.parametrize(
    ("tier", "wait", "limits"),
    [
        (FIVE_MINUTES, "tool", [3, 6, 8]),
        (FIVE_MINUTES, "turn", [2, 5, 10]),
        (FIVE_MINUTES, "approval", [11, 23, 49]),
        (HALF_HOUR, "tool", [1, 2, 2]),
        (HALF_HOUR, "turn", [1, 3, 7]),
        (HALF_HOUR, "approval", [11, 23, 49]),
        (ONE_HOUR, "tool", [1, 1, 2]),
        (ONE_HOUR, "turn", [2, 4, 8]),
        (ONE_HOUR, "approval", [18, 39, 50]),
    ],
)
def test_a_new_conversation_gets_the_documented_limits(tier, wait, limits):
    assert [ping_limit(traits(read), tier, 100_000, wait, Pauses()) for read in READS] == limits


@pytest.mark.parametrize("read", READS)
def test_a_twenty_minute_approval_stays_warm_whatever_came_before(read):
    assert warm_seconds("approval", Pauses(), read) > 1200
    assert warm_seconds("approval", seen("approval", *[86_400] * 40), read) > 1200


def test_a_tool_that_always_takes_long_earns_more_pings():
    pauses = seen("tool", *[1500] * 5)
    assert warm_seconds("tool", Pauses()) < 1500 <= warm_seconds("tool", pauses)
    assert warm_seconds("turn", pauses) == warm_seconds("turn", Pauses())


def test_a_person_who_only_returns_the_next_day_earns_fewer_pings():
    assert warm_seconds("turn", seen("turn", *[86_400] * KEPT), 0.025) < warm_seconds("turn", Pauses(), 0.025)


def test_the_summary_stays_small_and_keeps_the_rate_of_long_pauses():
    pauses = seen("tool", *[5, 5, 5, 600.2] * 1000)
    assert pauses.tool == (601,) * KEPT
    assert len(pauses.tool) / pauses.count == pytest.approx(1 / 4, rel=0.1)
    assert Pauses.model_validate_json(pauses.compact()) == pauses


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("keep_alive", [True, False])
def test_a_short_tool_loop_never_pays_for_an_hour(read, keep_alive):
    for pauses in (Pauses(), seen("tool", *[20] * 30)):
        assert auto(pauses, traits(read), conversation=False, keep_alive=keep_alive) == FIVE_MINUTES


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("tokens", [0, 2_000, 100_000, 900_000])
def test_a_conversation_of_any_size_starts_on_the_default_lifetime(read, tokens):
    assert choose_tier(traits(read), tokens, Pauses(), conversation=True, keep_alive=True) == FIVE_MINUTES


def test_auto_buys_the_lifetime_that_would_have_covered_the_pauses():
    assert auto(Pauses()) == FIVE_MINUTES
    assert auto(seen("turn", *[3000] * 4)) == ONE_HOUR
    assert auto(seen("tool", *[3000] * 4), conversation=False) == ONE_HOUR
    assert auto(seen("approval", *[3000] * 4), conversation=False) == ONE_HOUR
    openai = traits(tiers=(HALF_HOUR, HALF_DAY))
    assert auto(Pauses(), openai) == HALF_HOUR
    assert auto(seen("turn", *[30_000] * 8), openai) == HALF_DAY


def test_auto_keeps_five_minutes_when_long_pauses_are_rare_or_beyond_reach():
    assert auto(seen("turn", *[3000] * 4, *[20] * 500)) == FIVE_MINUTES
    assert auto(seen("turn", *[86_400] * 10)) == FIVE_MINUTES


def test_auto_buys_an_hour_where_uncached_text_makes_pings_dear():
    pauses = seen("turn", *[500] * 8)
    assert auto(pauses) == FIVE_MINUTES
    assert choose_tier(traits(), 50_000, pauses, 50_000, conversation=True, keep_alive=True) == ONE_HOUR


def test_a_conversation_without_pings_gets_up_to_an_hour():
    assert auto(Pauses(), keep_alive=False) == ONE_HOUR
    assert auto(Pauses(), traits(tiers=(HALF_HOUR, HALF_DAY)), keep_alive=False) == HALF_HOUR
