"""Each cause on the emulator. At `PRICES`, a token costs 11.5 millionths more to write than to read."""

import asyncio

import pytest

from tests.report.scenes import PRICES, VENDORS, causes, interfering, pinged_run, read
from tests.support.runs import SYSTEM, fetch, make_agent, tool_loop, unique
from warmloop import Limits, PromptCachePolicy
from warmloop.testing import Fault, Say

REWRITTEN, REWRITTEN_LONG, PLAIN = 11.5e-6, 19e-6, 9e-6


@pytest.fixture
def run(emu, client):
    async def run(*tools, steps=2, vendor="anthropic", **config):
        emu.script = tool_loop(steps)
        config = {"model": VENDORS[vendor], "prices": PRICES} | config
        result = await make_agent(*tools or [fetch], vendor=vendor, **config).run("Go")
        found = await read(client, result.id)
        assert found.usage == result.usage
        return found

    return run


def priced(row):
    return row.miss.tokens, pytest.approx(row.miss.usd)


HEAD_ONLY = {"prompt_cache": PromptCachePolicy(cache_history=False)}
TAIL = {"context": lambda run: f"It is step {run.step}. " * 60}
HEALTHY = [
    *({"vendor": vendor} for vendor in VENDORS),
    *({"vendor": vendor} | HEAD_ONLY for vendor in ("anthropic", "openai", "gemini")),
    {"vendor": "anthropic", "model": "claude-sonnet-4-6"} | TAIL,
    {"vendor": "openai", "model": "gpt-5.5"},
    {"vendor": "openai", "model": "gpt-4o"} | TAIL,
    {"vendor": "openai", "prompt_cache": None},
    {"vendor": "gemini", "model": "gemini-4-flash"},
    {"vendor": "gemini"} | TAIL,
]


async def test_a_healthy_run_has_no_cause_beyond_its_first_write(run):
    runs = await asyncio.gather(*(run(system_prompt=unique() + SYSTEM, **config) for config in HEALTHY))
    for config, found in zip(HEALTHY, runs, strict=True):
        assert causes(found) == ["first_write", None, None], config


async def test_a_first_write_is_paid_once_for_runs_that_share_a_prefix(run, emu):
    first, second = await run(steps=0), await run(steps=0)
    written = emu.requests[0].written
    assert priced(first.rows[0]) == (written, written * REWRITTEN)
    assert causes(second) == [None]


async def test_a_short_prompt_is_below_the_minimum_until_it_grows(run, emu):
    found = await run(steps=3, model="claude-sonnet-4-6", system_prompt="Be brief.")
    assert causes(found) == ["below_minimum", "below_minimum", "first_write", None]
    before = emu.requests[0].input_tokens
    assert priced(found.rows[1]) == (before, before * PLAIN)
    assert "1,024" in found.rows[1].miss.detail


@pytest.mark.parametrize(
    ("vendor", "ttl", "lasts", "price"),
    [
        ("anthropic", None, 300, REWRITTEN),
        ("anthropic", 3_600, 3_600, REWRITTEN_LONG),
        ("gemini", None, 300, PLAIN),
    ],
)
async def test_an_entry_expires_after_a_long_gap(run, emu, vendor, ttl, lasts, price):
    async def outlast():
        await asyncio.sleep(0.11)
        emu.advance(lasts + 1)

    found = await run(
        interfering(outlast),
        vendor=vendor,
        prompt_cache=PromptCachePolicy(ttl_seconds=ttl, keep_alive=False),
        limits=Limits(clock_speed=lasts * 10),
    )
    assert causes(found) == ["first_write", None, "expired"]
    lost = emu.requests[1].input_tokens
    assert priced(found.rows[2]) == (lost, lost * price)
    assert found.rows[2].gap > lasts
    assert found.rows[2].miss.detail.startswith("a gap of ")


@pytest.mark.parametrize("vendor", ["anthropic", "openai", "gemini"])
async def test_an_unchanged_prefix_that_is_evicted_early_is_the_vendors_miss(run, emu, vendor):
    """Its price is what the run cost beyond a twin that was not evicted, at the public prices."""
    hour = {"vendor": vendor, "prices": None}
    if vendor == "anthropic":
        hour["prompt_cache"] = PromptCachePolicy(ttl_seconds=3_600)
    twin = await run(interfering(list), **hour)
    emu.forget()
    found = await run(interfering(emu.forget), **hour)
    assert causes(found) == ["first_write", None, "vendor_miss"]
    assert found.rows[2].miss.usd == pytest.approx(found.usage.cost_usd - twin.usage.cost_usd)
    assert found.rows[2].miss.detail.startswith("same prefix")


async def test_an_adopted_prompt_is_a_changed_prefix_with_its_first_difference(emu, client):
    day = iter(["Monday", "Tuesday"])
    agent = make_agent(system_prompt=lambda: f"Today is {next(day)}.\n{SYSTEM}", prices=PRICES)
    async with agent.conversation() as chat:
        await chat.send("One")
        adoption = await chat.adopt()
        await chat.send("Two")
        await chat.send("Three")
    found = await read(client, chat.id)
    assert causes(found) == ["first_write", "prefix_changed", None]
    assert priced(found.rows[1]) == (adoption.lost_tokens, adoption.lost_tokens * REWRITTEN)
    assert found.rows[1].miss.detail.startswith("system prompt, at character 9: 'Today is Monday.\\nRule")
    assert "became 'Today is Tuesday." in found.rows[1].miss.detail


async def test_compaction_rewrites_what_follows_the_system_prompt(emu, client):
    def script(prompt):
        if "summary now" in prompt.last_user:
            return "Fetched some records. " * 50
        return Say("done") if "Fetched some" in str(prompt.messages) else tool_loop(9, size=4_000)(prompt)

    emu.script = script
    result = await make_agent(fetch, compact_at_tokens=8_000, prices=PRICES).run("Go")
    found = await read(client, result.id)
    assert found.rows[-2].call.purpose == "summary"
    assert causes(found) == ["first_write", *[None] * (len(found.rows) - 2), "compaction"]
    written = emu.requests[-1].written
    assert priced(found.rows[-1]) == (written, written * REWRITTEN)
    assert found.usage == result.usage


async def test_a_refused_marker_is_named_at_every_step(run, emu):
    emu.fail(Fault.refuse("cache_control"), times=None)
    found = await run()
    assert causes(found) == ["hint_refused"] * 3
    before = found.rows[1].result.usage.input_tokens
    assert priced(found.rows[2]) == (before, before * PLAIN)
    assert found.rows[2].miss.detail == "sent without cache_control"


async def test_a_refused_field_that_caches_nothing_is_not_blamed_for_a_miss(run, emu):
    emu.fail(Fault.refuse("diagnostics"), times=None)
    assert causes(await run(interfering(emu.forget))) == ["first_write", None, "vendor_miss"]


async def test_caching_that_is_off_is_priced(run, emu):
    found = await run(prompt_cache=None)
    assert causes(found) == ["caching_off"] * 3
    before = emu.requests[1].input_tokens
    assert priced(found.rows[2]) == (before, before * PLAIN)


async def test_counts_that_a_server_keeps_to_itself_have_no_price(run, emu):
    emu.report_cache_counts = False
    found = await run(vendor="openai-compatible")
    assert emu.requests[-1].read
    assert [(row.miss.cause, row.miss.usd) for row in found.rows] == [("not_reported", None)] * 3


async def test_a_model_without_a_price_has_misses_of_unknown_cost(run, emu):
    found = await run(interfering(emu.forget), vendor="openai-compatible", prices=None)
    assert causes(found) == ["first_write", None, "vendor_miss"]
    assert found.rows[2].miss.usd is None


async def test_a_stored_cache_is_healthy_and_leaving_it_is_a_first_write(run):
    found = await run(steps=5, vendor="gemini", prompt_cache=PromptCachePolicy(ttl_seconds=3_600))
    left = next(index for index, row in enumerate(found.rows) if row.call.outgrown)
    assert 1 < left < 5
    assert causes(found) == [*[None] * left, "first_write", *[None] * (5 - left)]


async def test_a_snapshot_is_warm_or_written_anew(emu, client):
    emu.script = tool_loop(2)
    agent = make_agent(fetch)
    snapshot = await client.snapshot((await agent.run("Go")).id)
    assert causes(await read(client, (await agent.run("More", snapshot=snapshot)).id)) == [None]
    emu.forget()
    assert causes(await read(client, (await agent.run("More", snapshot=snapshot)).id)) == ["first_write"]


async def test_a_ping_that_finds_the_entry_gone_takes_the_miss(emu, client):
    result = await pinged_run(emu, client, evicted=True)
    found = await read(client, result.id)
    assert [row.call.purpose for row in found.rows] == ["step", "ping", "step"]
    assert causes(found) == ["first_write", "vendor_miss", None]
    assert found.usage == result.usage
