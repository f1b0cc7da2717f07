import pytest

from tests.support.runs import fetch, filler, make_agent, serving, tool_loop
from warmloop import Budget, RunFailed, Usage
from warmloop.testing import Call, Fault, Say

pytestmark = pytest.mark.usefixtures("temporal")


def fan_out(child, count, work):
    tasks = Say(calls=[Call(child.name, {"prompt": f"Task {n}"}) for n in range(count)])
    return lambda prompt: work(prompt) if child.name not in prompt.tools else "done" if prompt.step else tasks


async def test_sub_agents_run_as_children_and_their_usage_rolls_up(emu, client):
    child = make_agent(fetch, vendor="openai")
    parent = make_agent(child)
    emu.script = fan_out(child, 3, lambda p: filler(p.last_user, 5_000) if p.step else tool_loop(1)(p))
    async with serving(client, parent, cache_bytes=0):
        result = await client.result(await client.submit(parent.name, "Go"))

    assert list(emu.requests[-1].prompt.results) == [filler(f"Task {n}", 5_000) for n in range(3)]
    assert (result.steps, result.usage.input_tokens) == (8, sum(e.input_tokens for e in emu.requests))
    children = [await client.result(f"{result.id}~{child.name}-1.{n}") for n in range(3)]
    assert 0 < sum(found.usage.cost_usd for found in children) < result.usage.cost_usd


async def test_a_sub_agent_without_an_answer_or_a_task_gives_an_error_result(emu):
    child = make_agent(fetch, max_steps=1)
    calls = Say(calls=[Call(child.name, {"prompt": "Go"}), Call(child.name, {"task": "Go"})])
    emu.script = lambda p: tool_loop(9)(p) if "fetch" in p.tools else "done" if p.step else calls
    await make_agent(child).run("Go")
    stopped, bad = emu.requests[-1].prompt.messages[-2:]
    assert (stopped.is_error, bad.is_error) == (True, True)
    assert "max_steps" in stopped.text
    assert "Bad arguments" in bad.text


@pytest.mark.parametrize("budget", [Budget(steps=3), Budget(tokens=12_000), Budget(usd=0.016)])
async def test_a_budget_stops_the_run_before_the_next_request(emu, budget):
    emu.script = tool_loop(50)
    result = await make_agent(fetch, budget=Budget(steps=40)).run("Go", budget=budget)
    assert (result.stop_reason, len(emu.requests)) == ("budget", 3)
    assert next(iter(budget.model_fields_set)) in result.detail


async def test_parallel_sub_agents_share_what_is_left(emu):
    child = make_agent(fetch)
    emu.script = fan_out(child, 3, tool_loop(50))
    result = await make_agent(child, budget=Budget(steps=10)).run("Go")
    assert (result.stop_reason, result.steps, len(emu.requests)) == ("budget", 10, 10)


async def test_a_budget_covers_a_whole_conversation(emu):
    async with make_agent(budget=Budget(steps=2)).conversation() as chat:
        reasons = [(await chat.send("Go")).stop_reason for _ in range(3)]
    assert (reasons, len(emu.requests)) == (["completed", "completed", "budget"], 2)


async def test_failed_attempts_count_and_cannot_outrun_the_budget(emu):
    emu.fail(Fault.cut_stream(), times=None)
    result = await make_agent(budget=Budget(tokens=8_000)).run("Go")
    assert (result.stop_reason, len(emu.requests)) == ("budget", 2)
    assert result.usage.input_tokens == sum(exchange.input_tokens for exchange in emu.requests)
    assert result.usage.cost_usd > 0


async def test_a_dollar_budget_needs_a_price_for_every_agent(emu):
    local = make_agent(vendor="openai-compatible", model="my-own")
    for agent in (local, make_agent(local)):
        with pytest.raises(RunFailed, match="none is known for 'my-own'"):
            await agent.run("Go", budget=Budget(usd=1))
    assert not emu.requests


def test_tokens_at_an_unknown_price_spend_a_dollar_budget():
    assert Budget(usd=1).left(0, Usage()).usd == 1
    assert Budget(usd=1).left(1, Usage(input_tokens=10)).spent == "usd"
