import asyncio
import os
import time

import pytest

from tests.support.processes import until
from tests.support.runs import assert_warm, fetch, filler, make_agent, model_calls, serving, tool_loop
from warmloop import Budget, Limits, PromptCachePolicy, tool
from warmloop.errors import RunCancelled
from warmloop.records import names
from warmloop.report.ledger import read
from warmloop.testing import Call, Fault, Say

pytestmark = pytest.mark.usefixtures("temporal")

# Five minutes last five seconds. The wide margin leaves a busy machine four of them to send a ping.
SPEED = 60
FAST = Limits(clock_speed=SPEED, ping_margin=240)
WAITS = [Say(calls=[Call("wait", {})]), "done"]


def pings(emu):
    return [exchange for exchange in emu.requests if exchange.ping]


def waiting_for(condition):
    async def wait() -> str:
        await until(condition)
        return "ok"

    return wait


def past_the_lifetime(emu):
    return lambda: emu.now() - emu.requests[0].at > 310


def without(body, *names):
    return {name: value for name, value in body.items() if name not in names}


async def test_pings_keep_a_slow_tools_prefix_and_are_booked(emulate, client):
    emu = emulate(WAITS, speed=SPEED)
    emu.fail(Fault.overloaded(), when=lambda exchange: exchange.ping)
    agent = make_agent(waiting_for(past_the_lifetime(emu)), limits=FAST)
    result = await agent.run("Go")

    first, failed, *sent, last = emu.requests
    assert last.read == first.input_tokens
    assert (failed.status, result.steps) == (529, 2)
    for ping in sent:
        assert (ping.json["max_tokens"], ping.read, ping.written) == (0, first.input_tokens, 0)
        assert without(ping.json, "max_tokens", "stream") == without(first.json, "max_tokens", "stream")
    recorded, ((call, _), _) = (
        await model_calls(client, result.id, names.PING),
        await model_calls(client, result.id),
    )
    assert {ping.cache for ping, _ in recorded} == {call.cache}
    assert result.usage.input_tokens == first.input_tokens * (1 + len(recorded)) + last.input_tokens
    assert len(recorded) >= max(len(sent) - 1, 1)


async def test_a_parent_stays_warm_while_its_sub_agent_works(emulate):
    emu = emulate(speed=SPEED)
    child = make_agent(waiting_for(past_the_lifetime(emu)), prompt_cache=None)
    emu.script = lambda p: (
        "done" if p.step else Say(calls=[Call(p.tools[0], {"prompt": "Go"} if p.tools != ["wait"] else {})])
    )
    await make_agent(child, limits=FAST).run("Go")
    assert emu.requests[-1].read == emu.requests[0].input_tokens


async def test_openai_is_pinged_by_prewarm(emulate):
    emu, limits = emulate(WAITS, speed=120), Limits(clock_speed=120, ping_margin=240)
    await make_agent(waiting_for(lambda: pings(emu)), vendor="openai", limits=limits).run("Go")
    assert pings(emu)[0].json["prompt_cache_options"]["prewarm"] is True
    assert pings(emu)[0].read == emu.requests[0].input_tokens


async def test_pinging_stops_for_each_of_its_reasons(emulate, client):
    """Each conversation is abandoned after one turn."""
    emu = emulate(speed=SPEED)
    cases = {
        # At a read price of 0.05, a wait for a turn gets five pings.
        "abandoned": ({}, 5),
        "revoked": ({}, 1),
        "budget": ({"budget": Budget(tokens=6_000)}, 1),
        "off": ({"prompt_cache": PromptCachePolicy(keep_alive=False)}, 0),
        "small": ({"system_prompt": "Short"}, 0),
        "gemini": ({"vendor": "gemini"}, 0),
    }
    emu.fail(Fault.bad_key(), times=None, when=lambda e: e.ping and e.prompt.last_user == "revoked")

    def counts():
        return {name: sum(ping.prompt.last_user == name for ping in pings(emu)) for name in cases}

    agents = {name: make_agent(limits=FAST, **config) for name, (config, _) in cases.items()}
    queue = agents["abandoned"].task_queue
    async with serving(client, *agents.values()):
        await client.result(await client.submit(queue, "finished"))
        for name, agent in agents.items():
            await client.conversation(agent.name, task_queue=queue).send(name)
        await until(lambda: counts()["abandoned"] == 5)
        await asyncio.sleep(3)
    assert counts() == {name: expected for name, (_, expected) in cases.items()}
    assert len(pings(emu)) == sum(counts().values())


@pytest.mark.parametrize("uncached", ["history", "context"])
async def test_pings_that_resend_uncached_text_cost_no_more_than_the_rewrite(emulate, client, uncached):
    emu, text = emulate([Say(calls=[Call("refund", {})]), "done"], speed=SPEED), filler(1, 6_000)
    config = {
        "history": {"prompt_cache": PromptCachePolicy(cache_history=False)},
        "context": {"context": lambda: text},
    }[uncached]
    refund = tool(name="refund", approval=True)(lambda: "refunded")
    agent = make_agent(refund, model="claude-opus-5", limits=FAST, **config)
    async with serving(client, agent):
        id = await client.submit(agent.name, text if uncached == "history" else "Go")
        await until(lambda: pings(emu) and emu.now() - pings(emu)[-1].at > 200)
        await client.cancel(id)
    spent = sum(ping.input_tokens - 0.9 * ping.read for ping in pings(emu))
    assert 0 < spent <= emu.requests[0].written * (1.25 - 0.1)


async def test_a_cancelled_conversation_keeps_the_cost_of_its_idle_pings(emulate, client):
    emu, agent = emulate(speed=SPEED), make_agent(limits=FAST)
    async with serving(client, agent):
        chat = client.conversation(agent.name)
        await chat.send("Go")
        await until(lambda: model_calls(client, chat.id, names.PING))
        await client.cancel(chat.id)
        with pytest.raises(RunCancelled):
            await client.result(chat.id)
    checkpoint, _ = await (await client.find(chat.id)).checkpoint()
    booked = (await read(client, await client.status(chat.id))).usage
    assert checkpoint.state.usage == booked
    assert booked.input_tokens >= 2 * emu.requests[0].input_tokens


async def test_a_ping_that_writes_is_the_last(emulate):
    emu = emulate(speed=SPEED)
    agent = make_agent(limits=FAST)
    agent.hooks.on("llm_response", lambda _: emu.forget())
    async with agent.conversation() as chat:
        await chat.send("Go")
        await until(lambda: pings(emu))
        await asyncio.sleep(3)
    assert [bool(ping.written) for ping in pings(emu)] == [True]


async def test_a_timer_that_comes_too_late_sends_nothing(emulate):
    emu, agent = emulate(speed=SPEED), make_agent(limits=Limits(clock_speed=SPEED, ping_margin=60))
    async with agent.conversation() as chat:
        await chat.send("Go")
    await until(past_the_lifetime(emu))
    async with agent.conversation(id=chat.id) as chat:
        await asyncio.sleep(1)
        await chat.send("Back")
    assert not pings(emu)


async def test_a_ping_in_flight_delays_no_step(emulate):
    emu = emulate(WAITS, speed=SPEED)
    hold = emu.hold(lambda exchange: exchange.ping)
    assert (await make_agent(waiting_for(hold.reached.is_set), limits=FAST).run("Go")).output == "done"
    assert pings(emu)[0].status is None


async def test_quick_steps_share_one_timer(emu, client):
    emu.script = tool_loop(5)
    result = await make_agent(fetch).run("Go")
    history = await client.temporal.get_workflow_handle(result.id).fetch_history()
    assert sum(event.HasField("timer_started_event_attributes") for event in history.events) == 1


async def test_a_twenty_minute_approval_stays_warm_through_a_kill(emulate, client, workers, ledger):
    emu = emulate([Say(calls=[Call("refund", {"n": 1})]), "done"], speed=40)
    first = await workers.start("tests.support.app:agent", LIMITS='{"clock_speed": 40, "ping_margin": 240}')
    id = await client.submit(os.environ["AGENT"], "Go")
    (pending,) = await until(lambda: client.pending(id))
    await workers.start("tests.support.app:agent")

    # Temporal's timeouts are not scaled, so a task that dies with the worker would outlast the entry.
    async def just_went_to_sleep():
        last = (await client.temporal.get_workflow_handle(id).fetch_history()).events[-1]
        fresh = time.time() - last.event_time.ToMilliseconds() / 1000 < 0.5
        return pings(emu) and fresh and last.HasField("timer_started_event_attributes")

    await until(just_went_to_sleep)
    first.kill()
    await until(lambda: emu.now() - emu.requests[0].at > 1_200)
    await client.approve(id, pending.call_id)
    await client.result(id)
    assert_warm(emu.requests)


async def test_auto_keeps_a_short_loop_on_five_minutes_and_moves_only_after_an_expiry(emulate, client):
    emu, auto = emulate(tool_loop(2), speed=3_000), PromptCachePolicy(ttl_seconds="auto", keep_alive=False)
    await make_agent(fetch, prompt_cache=auto).run("Go")
    assert not any(exchange.written_long for exchange in emu.requests)

    async def slow(n: int) -> None:
        await asyncio.sleep(0.2)

    emu.script = tool_loop(6, "slow")
    result = await make_agent(tool(slow), prompt_cache=auto, limits=Limits(clock_speed=3_000)).run("Go")
    lifetimes = [call.cache.ttl_seconds for call, _ in await model_calls(client, result.id)]
    assert (lifetimes[0], lifetimes[-1]) == (300, 3_600)
    assert emu.requests[3 + lifetimes.index(3_600) - 1].read == 0
