import itertools

import pytest

from tests.support.runs import MODELS, SYSTEM, assert_warm, fetch, make_agent, raw_inputs, tool_loop

pytestmark = pytest.mark.usefixtures("temporal")


def clock():
    ticks = itertools.count()
    return lambda: f"Time {next(ticks)}"


def times(exchange):
    return [n for n in range(9) if f"Time {n}".encode() in exchange.body]


async def test_context_is_a_tail_after_the_last_breakpoint_where_it_may_be(emu, client):
    emu.script = tool_loop(2)
    result = await make_agent(fetch, context=clock(), model="claude-sonnet-5").run("Go")
    assert [times(exchange) for exchange in emu.requests] == [[0], [1], [2]]
    assert [call["tail"] for call in await raw_inputs(client, result.id)] == ["Time 0", "Time 1", "Time 2"]
    for before, after in itertools.pairwise(emu.requests):
        assert after.body.rindex(b"cache_control") < after.body.rindex(b"Time ")
        assert after.read == before.read + before.written > 0


@pytest.mark.parametrize("model", [MODELS["anthropic"], MODELS["openai"], "gpt-5.6-sol", "gemini-4-neon"])
async def test_context_stays_where_taking_it_back_would_cost(emu, model):
    emu.script = tool_loop(2, size=12_000)
    await make_agent(fetch, context=clock(), model=model, provider=None).run("Go")
    assert [times(exchange) for exchange in emu.requests] == [[0], [0, 1], [0, 1, 2]]
    assert {exchange.prompt.system for exchange in emu.requests} == {SYSTEM}
    assert_warm(emu.requests)


async def test_context_that_has_not_changed_is_not_repeated(emu):
    emu.script = tool_loop(2)
    await make_agent(fetch, context=lambda run: f"User {run.metadata['user']}").run(
        "Go", metadata={"user": "Ada"}
    )
    assert emu.requests[-1].body.count(b"User Ada") == 1
