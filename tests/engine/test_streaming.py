import contextlib

import pytest

from tests.support.runs import fetch, make_agent, serving, shown, unique
from warmloop import Limits, RunFailed, tool
from warmloop.testing import Call, Fault, Say

pytestmark = pytest.mark.usefixtures("temporal")

SCRIPT = [Say("Let me look that up.", calls=[Call("fetch", {"n": 1})]), "It is on its way to you."]
STEPS = ["llm_request", "llm_response", "tool_call", "tool_result", "llm_request", "llm_response", "result"]


async def test_a_stream_gives_deltas_and_steps_and_adds_nothing_to_history(emu, client):
    emu.script = SCRIPT
    events = [event async for event in make_agent(fetch).stream("Go")]
    assert [event.event for event in events if event.event != "llm_text"] == STEPS
    assert len(events) > len(STEPS) + 2
    assert shown(events) == ["Let me look that up.", events[-1].data["result"].output]
    assert not [
        item async for item in (await client.find(events[0].run_id)).forwards() if item.name == "text"
    ]


@pytest.mark.parametrize("fault", [Fault.cut_stream(), Fault.stream_error()])
async def test_a_retry_is_marked_so_that_text_is_shown_once(emu, fault):
    emu.script = SCRIPT
    emu.fail(fault, when=lambda exchange: exchange.prompt.step == 1)
    events = [event async for event in make_agent(fetch).stream("Go")]
    assert {event.attempt for event in events if event.event == "llm_text" and event.step == 2} == {1, 2}
    assert shown(events) == ["Let me look that up.", "It is on its way to you."]


async def test_text_that_the_workflow_throws_away_is_marked_too(emu):
    emu.script = lambda _: Say("Half", stop="length") if len(emu.requests) == 1 else "Whole"
    assert "".join(shown([event async for event in make_agent().stream("Go")])) == "Whole"


async def test_leaving_a_stream_cancels_its_run(emu, client):
    emu.hold(after_start=True)
    id = unique()
    async with contextlib.aclosing(make_agent().stream("Go", id=id)) as stream:
        async for event in stream:
            if event.event == "llm_text":
                break
    assert (await client.status(id)).status == "cancelled"


async def test_a_stream_raises_what_the_run_does(emu):
    emu.fail(Fault.bad_key())
    with pytest.raises(RunFailed):
        _ = [event async for event in make_agent().stream("Go")]


@pytest.mark.parametrize("text", [False, True])
async def test_a_remote_client_gets_steps_and_text_if_it_asks(emu, client, text):
    emu.script, agent = SCRIPT, make_agent(fetch)
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go", stream_text=text)
        events = [event async for event in client.events(id)]
    assert [event.event for event in events if event.event != "llm_text"] == STEPS
    assert shown(events) == ["Let me look that up.", "It is on its way to you."] * text


async def test_remote_events_follow_continue_as_new_and_include_inline_tools(emu, client):
    emu.script = [Say(calls=[Call("quick", {})])] * 8 + ["done"]
    agent = make_agent(tool(name="quick", inline=True)(lambda: "ok"), limits=Limits(rollover_events=20))
    async with serving(client, agent):
        events = [event async for event in client.events(await client.submit(agent.name, "Go"))]
    assert [event.step for event in events if event.event == "llm_response"] == list(range(1, 10))
    assert [event.step for event in events if event.event == "tool_result"] == list(range(1, 9))
