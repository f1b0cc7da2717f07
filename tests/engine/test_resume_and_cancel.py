import asyncio

import pytest
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from tests.support.processes import until
from tests.support.runs import MODELS, assert_warm, fetch, make_agent, raw_inputs, serving, tool_loop, unique
from warmloop import Limits, RunFailed, tool
from warmloop.errors import Rejected, RunCancelled
from warmloop.report import ledger
from warmloop.testing import Call, Fault, Say


def counting(ran, **options):
    @tool(name="act", **options)
    async def act(n: int) -> str:
        ran.append(n)
        return f"did {n} " * 400

    return act


@pytest.mark.parametrize("options", [{}, {"inline": True}])
async def test_a_failed_run_goes_on_from_its_step_with_the_same_hint(emu, client, options):
    emu.script, ran = tool_loop(3, "act"), []
    agent = make_agent(counting(ran, **options))
    emu.fail(Fault.quota(), times=2, when=lambda exchange: exchange.prompt.step == 2)
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go")
        for _ in range(2):
            with pytest.raises(RunFailed, match=r"PermanentError|limit|credit"):
                await client.result(id)
            failed = (await raw_inputs(client, id))[-1]
            await asyncio.gather(client.resume(id), client.resume(id))
        result = await client.result(id)

    assert (result.output, result.steps, ran) == ("done", 4, [0, 1, 2])
    assert (await raw_inputs(client, id))[0]["cache"] == failed["cache"]
    assert emu.requests[2].body == emu.requests[3].body == emu.requests[4].body
    assert result.usage.input_tokens == sum(e.input_tokens for e in emu.requests if e.status == 200)
    assert_warm(emu.requests)


async def test_a_long_outage_fails_the_run_which_resumes_after_it(emu, temporal):
    agent, id = make_agent(limits=Limits(retry_for=1)), unique()
    emu.fail(Fault.overloaded(), times=None)
    with pytest.raises(RunFailed, match="gave up at attempt"):
        await agent.run("Go", id=id)
    with pytest.raises(RunFailed):
        await agent.run("Go", id=id)
    emu.recover()
    assert (await agent.resume(id)).stop_reason == "completed"


async def test_a_failure_in_a_sub_agent_resumes_inside_it(emu, client):
    def script(prompt):
        if "act" in prompt.tools:
            steps = 2 if prompt.last_user == "doomed" else 1
            return (
                tool_loop(steps, "act")(prompt)
                if prompt.step
                else Say(calls=[Call("act", {"n": 10 * steps})])
            )
        tasks = [Call(child.name, {"prompt": task}) for task in ("fine", "doomed")]
        return " ".join(prompt.results) if prompt.step else Say(calls=tasks)

    ran, emu.script = [], script
    child = make_agent(counting(ran, inline=True))
    parent, id = make_agent(child), unique()
    emu.fail(Fault.bad_key(), when=lambda e: e.prompt.last_user == "doomed" and e.prompt.step == 1)
    with pytest.raises(RunFailed, match=r"Sub-agent run .* failed: .*API key"):
        await parent.run("Go", id=id)
    with pytest.raises(Rejected, match="Resume its parent"):
        await client.resume(f"{id}~{child.name}-1.1")

    result = await parent.resume(id)
    answered = [exchange for exchange in emu.requests if exchange.status == 200]
    assert (result.output, sorted(ran), result.steps) == ("done done", [1, 10, 20], 7)
    assert result.usage.input_tokens == sum(exchange.input_tokens for exchange in answered)


async def test_a_conversation_resumes_its_failed_turn(emu, temporal):
    emu.script, ran = tool_loop(2, "act"), []
    emu.fail(Fault.quota(), when=lambda exchange: exchange.prompt.step == 1)
    agent = make_agent(counting(ran, inline=True))
    async with agent.conversation() as chat:
        with pytest.raises(RunFailed):
            await chat.send("Go")
    assert (await agent.resume(chat.id)).output == "done"
    assert ran == [0, 1]
    assert emu.requests[1].body == emu.requests[2].body


async def test_a_prompt_that_is_refused_does_not_spoil_the_conversation(emu, temporal):
    emu.fail(Fault.bad_request("No"), times=None, when=lambda exchange: b"poison" in exchange.body)
    async with make_agent().conversation() as chat:
        await chat.send("One")
        with pytest.raises(RunFailed):
            await chat.send("poison")
        assert (await chat.send("Two")).stop_reason == "completed"


async def test_a_run_that_failed_before_its_first_step_starts_again(emu, client):
    agent, other = make_agent(), make_agent()
    other.task_queue = agent.task_queue
    async with serving(client, other):
        id = await client.submit(agent.name, "Go")
        with pytest.raises(RunFailed, match="Unknown agent"):
            await client.result(id)
    async with serving(client, agent):
        await client.resume(id)
        assert (await client.result(id)).stop_reason == "completed"


async def test_a_terminated_run_is_not_guessed_at(emu, client):
    emu.script, agent = tool_loop(3), make_agent(fetch)
    hold = emu.hold(lambda exchange: exchange.prompt.step == 1)
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go")
        await until(hold.reached.is_set)
        await client.temporal.get_workflow_handle(id).terminate()
    with pytest.raises(Rejected, match="was terminated"):
        await client.resume(id)


def fast_and_stuck():
    stopped, both = asyncio.Event(), []

    async def stuck() -> None:
        both.append(1)
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    return stuck, stopped, both


async def fetched(client, id):
    return any(
        [item.result async for item in (await client.find(id)).forwards() if item.name == "warmloop.tool"]
    )


@pytest.mark.parametrize("vendor", MODELS)
async def test_cancel_stops_calls_keeps_results_and_leaves_a_valid_transcript(emu, client, vendor):
    emu.script = [Say(calls=[Call("fetch", {"n": 1, "size": 8}), Call("stuck", {})]), "done"]
    stuck, stopped, started = fast_and_stuck()
    agent = make_agent(fetch, stuck, vendor=vendor)
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go")
        await until(lambda: started and fetched(client, id))
        await client.cancel(id)
        with pytest.raises(RunCancelled):
            await client.result(id)
        await stopped.wait()

    assert (await agent.run("Again", snapshot=await client.snapshot(id))).output == "done"
    real, cut = (message for message in emu.requests[1].prompt.messages if message.role == "tool")
    assert len(real.text) == 8
    assert "Cancelled while it ran" in cut.text
    assert_warm(emu.requests)


async def test_an_interrupted_turn_leaves_the_conversation_usable(emu, client):
    emu.script = [Say(calls=[Call("fetch", {"n": 1, "size": 8}), Call("stuck", {})]), "done"]
    stuck, _, started = fast_and_stuck()
    async with make_agent(fetch, stuck).conversation() as chat:
        turn = asyncio.create_task(chat.send("Go"))
        await until(lambda: started and fetched(client, chat.id))
        await chat.interrupt()
        assert (await turn).stop_reason == "cancelled"
        assert (await chat.send("Again")).output == "done"
    assert [message.role for message in emu.requests[1].prompt.messages][-3:] == ["tool", "tool", "user"]


async def test_cancel_reaches_sub_agents(emu, client):
    stuck, stopped, started = fast_and_stuck()
    child = make_agent(stuck)
    parent = make_agent(child)
    emu.script = lambda prompt: Say(
        calls=[Call(prompt.tools[0], {} if "stuck" in prompt.tools else {"prompt": "Go"})]
    )
    async with serving(client, parent):
        id = await client.submit(parent.name, "Go")
        await until(lambda: started)
        await client.cancel(id)
        with pytest.raises(RunCancelled):
            await client.result(id)
        await stopped.wait()
    assert (await client.status(f"{id}~{child.name}-1.0")).status == "cancelled"
    checkpoint, _ = await (await client.find(id)).checkpoint()
    assert checkpoint.state.usage.input_tokens == sum(exchange.input_tokens for exchange in emu.requests)


async def test_an_interrupted_call_is_stopped_and_still_booked(emu, client):
    emu.hold(after_start=True)
    agent, speaking = make_agent(), asyncio.Event()
    agent.hooks.on("llm_text", lambda _: speaking.set())
    async with agent.conversation() as chat:
        turn = asyncio.create_task(chat.send("Go"))
        await speaking.wait()
        await chat.interrupt()
        assert ((await turn).stop_reason) == "cancelled"

        async def stopped():
            described = await client.temporal.get_workflow_handle(chat.id).describe()
            return not described.raw_description.pending_activities

        await until(stopped)
        usage = (await chat.send("Again")).usage
    assert usage.input_tokens == sum(exchange.input_tokens for exchange in emu.requests)


@pytest.mark.parametrize("kind", ["run", "sub-agent", "conversation", "in process"])
async def test_a_cancelled_call_is_booked_before_its_run_closes(emu, client, kind):
    emu.script = lambda p: Say(calls=[Call(p.tools[0], {"prompt": "Go"})]) if p.tools else "A long answer"
    emu.hold(lambda exchange: not exchange.prompt.tools, after_start=True)
    # Without heartbeats, only its own process can stop the call.
    limits = Limits(heartbeat_timeout=3_600 if kind == "in process" else 2)
    speaker, speaking, id = make_agent(limits=limits), asyncio.Event(), unique()
    speaker.hooks.on("llm_text", lambda _: speaking.set())
    agent = make_agent(speaker) if kind == "sub-agent" else speaker

    async def submitted():
        return await client.result(await client.submit(agent.name, "Go", id=id))

    async with serving(client, agent):
        begin = {
            "conversation": lambda: client.conversation(agent.name, id=id).send("Go"),
            "in process": lambda: agent.run("Go", id=id),
        }.get(kind, submitted)
        running = asyncio.create_task(begin())
        await speaking.wait()
        running.cancel() if kind == "in process" else await client.cancel(id)
        await asyncio.gather(running, return_exceptions=True)
        with pytest.raises(RunCancelled):
            await client.result(id)

    sent = sum(exchange.input_tokens for exchange in emu.requests)
    checkpoint, _ = await (await client.find(id)).checkpoint()
    assert checkpoint.state.usage.input_tokens == sent
    assert (await ledger.read(client, await client.status(id))).usage.input_tokens == sent


@pytest.mark.parametrize(
    "reply", ["An answer", Say(calls=[Call("act", {"n": 1})])], ids=["answer", "approval"]
)
async def test_a_reply_that_ends_after_the_cancel_is_booked_and_not_acted_on(emu, client, reply):
    emu.script, hold = [reply], emu.hold()
    agent = make_agent(counting([], approval=True), limits=Limits(heartbeat_timeout=3_600))
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go")
        await until(hold.reached.is_set)
        await client.cancel(id)
        await client.pending(id)  # The query is answered after the workflow has seen the cancel.
        hold.release()
        with pytest.raises(RunCancelled):
            await asyncio.wait_for(client.result(id), 20)
        emu.script = ["done"]
        await client.resume(id)
        result = await client.result(id)
    first, again = emu.requests
    assert (result.output, again.body) == ("done", first.body)
    assert result.usage.input_tokens == first.input_tokens + again.input_tokens


async def test_a_timeout_around_a_conversation_interrupts_its_turn(emu, client):
    hold, agent = emu.hold(), make_agent()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit, agent.conversation(id=agent.name) as chat:
            agent.hooks.on("llm_request", lambda _: limit.reschedule(asyncio.get_running_loop().time() + 0.5))
            await chat.send("Go")
    hold.release()

    async def interrupted():
        return (await (await client.find(chat.id)).checkpoint())[0].state

    assert (await until(interrupted)).turn is None


async def test_a_temporal_reset_goes_on_with_the_same_bytes(emu, client):
    emu.script, agent = tool_loop(3), make_agent(fetch)
    async with serving(client, agent, cache_bytes=0):
        id = await client.submit(agent.name, "Go")
        await client.result(id)
        events = (await client.temporal.get_workflow_handle(id).fetch_history()).events
        scheduled = [event.activity_task_scheduled_event_attributes for event in events]
        third = [about for about in scheduled if about.activity_type.name == "warmloop.model"][2]
        reset = ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_task_finish_event_id=third.workflow_task_completed_event_id,
            request_id=id,
        )
        reset.workflow_execution.workflow_id = id
        await client.temporal.workflow_service.reset_workflow_execution(reset)
        assert (await client.result(id)).output == "done"
    assert [exchange.body for exchange in emu.requests[4:]] == [
        exchange.body for exchange in emu.requests[2:4]
    ]
