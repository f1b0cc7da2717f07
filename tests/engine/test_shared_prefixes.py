import asyncio
import os

import pytest

from tests.support.processes import until
from tests.support.runs import SYSTEM, fetch, filler, make_agent, model_calls, serving, tool_loop, unique
from warmloop import Limits, PromptCachePolicy
from warmloop.providers import GeminiProvider
from warmloop.testing import Fault

pytestmark = pytest.mark.usefixtures("temporal")

HOUR = PromptCachePolicy(ttl_seconds=3_600)
LARGE = filler("manual", 200_000)


def gemini(*tools, **config):
    return make_agent(*tools, vendor="gemini", **{"prompt_cache": HOUR} | config)


def creates(emu):
    return [
        request for request in emu.cache_requests if request.path.endswith("cachedContents") and request.body
    ]


async def prefix_workflows(client, agent):
    query = f'WorkflowType = "warmloop.Prefix" AND TaskQueue = "{agent.name}"'
    return [found async for found in client.temporal.list_workflows(query)]


@pytest.mark.usefixtures("ledger")
async def test_fifty_cold_runs_on_three_workers_write_the_prefix_once(emulate, client, workers):
    emu, name = emulate(latency=0.3), os.environ["AGENT"]
    agents = [f"tests.support.cold:{vendor}" for vendor in ("anthropic", "openai", "gemini")]
    await asyncio.gather(*(workers.start(*agents) for _ in range(3)))
    for vendor in ("anthropic", "openai", "gemini"):
        ids = await asyncio.gather(*(client.submit(f"{name}-{vendor}", f"Question {n}") for n in range(50)))
        await asyncio.gather(*map(client.result, ids))
        sent = [exchange for exchange in emu.requests if exchange.vendor == vendor]
        assert [exchange.read > 4_000 for exchange in sent].count(False) == (vendor != "gemini"), vendor
    assert all("warmloop.usage" in worker.log.read_text() for worker in workers.processes)
    (cache,) = emu.caches
    # The emulator's own hour has not passed: only its owner can have removed it.
    await until(lambda: cache.deleted)
    assert len(emu.caches) == 1


async def test_a_warm_prefix_costs_no_round_trip(emu, client):
    agent = make_agent()
    async with serving(client, agent):
        for _ in range(3):
            await client.result(await client.submit(agent.name, "Go"))
        assert len(await until(lambda: prefix_workflows(client, agent))) == 1
        await asyncio.sleep(1)
        assert len(await prefix_workflows(client, agent)) == 1


@pytest.mark.usefixtures("ledger")
async def test_followers_go_on_when_the_leader_dies(emu, client, workers):
    hold, name = emu.hold(), f"{os.environ['AGENT']}-anthropic"
    leader = await workers.start("tests.support.cold:anthropic")
    await client.submit(name, "Leader")
    await until(hold.reached.is_set)
    leader.kill()
    async with serving(client, make_agent(name=name)):
        ids = [await client.submit(name, f"Follower {n}") for n in range(3)]
        assert [(await client.result(id)).stop_reason for id in ids] == ["completed"] * 3


async def test_followers_do_not_wait_for_a_leader_that_hangs(emu, client):
    hold, agent = emu.hold(), make_agent()
    async with serving(client, agent):
        await client.submit(agent.name, "Leader")
        await until(hold.reached.is_set)
        await client.result(await client.submit(agent.name, "Follower"))
        assert emu.requests[0].status is None


@pytest.mark.parametrize(
    ("policy", "argument", "variable", "ttl"),
    [
        (900, 600, "300", "900s"),
        (None, 600, "300", "600s"),
        (None, None, "300", "300s"),
        (None, None, "", None),
    ],
)
async def test_geminis_lifetime_comes_from_policy_then_argument_then_variable(
    emu, client, monkeypatch, policy, argument, variable, ttl
):
    monkeypatch.setenv("GEMINI_PROMPT_CACHE_TTL", variable)
    own = GeminiProvider(prompt_cache_ttl=argument)
    agent = make_agent(own=own, model="gemini-3.8-flash", prompt_cache=PromptCachePolicy(ttl_seconds=policy))
    ((call, _),) = await model_calls(client, (await agent.run("Go")).id)
    assert [request.json["ttl"] for request in creates(emu)] == [ttl] * bool(ttl)
    assert call.cache.ttl_seconds == (ttl and int(ttl[:-1]))
    assert ("cachedContent" in emu.requests[0].json) == bool(ttl)


async def test_a_model_without_explicit_caching_runs_implicit(emu):
    await gemini(model="gemini-4-neon").run("Go")
    assert not emu.cache_requests


async def test_a_prefix_that_is_too_small_is_tried_once_in_ten_minutes(emu, client):
    emu.script, agent = (
        tool_loop(1, size=8),
        gemini(fetch, system_prompt=SYSTEM[:9_000], limits=Limits(clock_speed=100)),
    )
    async with serving(client, agent):
        first = await client.result(await client.submit(agent.name, filler(1, 40_000)))
        await client.result(await client.submit(agent.name, "Go"))
        assert len(creates(emu)) == 1
        await asyncio.sleep(6)
        await client.result(await client.submit(agent.name, "Go"))
    assert (len(creates(emu)), emu.caches) == (2, [])
    assert "contents" not in creates(emu)[0].json
    (_, reply), _ = await model_calls(client, first.id)
    assert "too small" in reply.cache.dropped[0].reason


async def test_a_cache_that_was_deleted_is_recovered_within_the_call(emu, client):
    def delete(n: int) -> None:
        emu.delete_caches()

    emu.script = tool_loop(1, "delete")
    result = await gemini(delete).run("Go")
    assert [exchange.status for exchange in emu.requests] == [200, 403, 200]
    assert [reply.cache.stored_cache for _, reply in await model_calls(client, result.id)] == [
        c.name for c in emu.caches
    ]


async def test_a_second_worker_finds_the_cache_without_asking_the_vendor(emu, client):
    name = unique()
    for _ in range(2):
        async with serving(client, gemini(name=name)):
            await client.result(await client.submit(name, "Go"))
            asked = len(emu.cache_requests)
    assert (len(emu.caches), asked) == (1, 2)


async def test_a_create_whose_reply_is_lost_makes_one_cache(emu):
    emu.fail(Fault.lost_reply(), caches=True, when=lambda request: bool(request.body))
    await gemini().run("Go")
    assert [cache.name for cache in emu.caches] == [emu.requests[0].json["cachedContent"]]


async def test_a_cache_is_extended_while_in_use_and_its_storage_is_counted(emulate, client):
    emu = emulate(speed=400)
    agent, costs = gemini(limits=Limits(clock_speed=400)), []
    async with serving(client, agent):
        while not costs or emu.now() - emu.requests[0].at < 3_700:
            ((_, reply),) = await model_calls(
                client, (await client.result(await client.submit(agent.name, "Go"))).id
            )
            costs.append(reply.overhead.cost_usd if reply.overhead else 0)
            await asyncio.sleep(0.5)
    (cache,) = emu.caches
    assert 1 < sum(map(bool, costs)) < len(costs)
    # At a dollar for a million token-hours.
    assert sum(costs) == pytest.approx(
        cache.tokens * (cache.expires_at - cache.created_at) / 3_600e6, rel=0.1
    )


@pytest.mark.parametrize("system", [SYSTEM, LARGE], ids=["small", "large"])
async def test_a_long_gemini_run_costs_at_most_five_percent_more_with_a_lifetime(emulate, system):
    costs = []
    for policy in (PromptCachePolicy(), HOUR):
        emu = emulate(tool_loop(99), keep_bodies=False)
        costs.append(
            (await gemini(fetch, system_prompt=system, prompt_cache=policy).run("Go")).usage.cost_usd
        )
    print(f"100 steps: {costs}")
    assert costs[1] <= 1.05 * costs[0]
    assert [cache.deleted for cache in emu.caches] == [True]


async def test_many_short_gemini_runs_cost_less_with_a_lifetime(emulate, client):
    costs = []
    for policy in (PromptCachePolicy(), HOUR):
        emulate(tool_loop(1))
        agent = gemini(fetch, system_prompt=LARGE, prompt_cache=policy)
        async with serving(client, agent):
            results = [await client.result(await client.submit(agent.name, f"Go {n}")) for n in range(20)]
        costs.append(sum(result.usage.cost_usd for result in results))
    print(f"20 runs: {costs}")
    assert costs[1] < costs[0]
