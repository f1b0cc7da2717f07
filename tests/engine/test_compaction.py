import itertools

import pytest
from pydantic import BaseModel

from tests.support.runs import (
    MODELS,
    SYSTEM,
    assert_warm,
    counting,
    fetch,
    filler,
    is_summary,
    make_agent,
    model_calls,
)
from warmloop import Limits, RunFailed
from warmloop.testing import Call, Fault, Say

pytestmark = pytest.mark.usefixtures("temporal")


def chains(exchanges):
    """The answered requests, split after each summary."""
    groups = [[]]
    for exchange in exchanges:
        if exchange.status == 200:
            groups[-1].append(exchange)
            if is_summary(exchange.prompt):
                groups.append([])
    return groups


@pytest.mark.parametrize("vendor", MODELS)
async def test_the_summary_reads_the_cache_and_the_prefix_stays(emu, client, vendor):
    emu.script = counting(20)
    agent = make_agent(fetch, vendor=vendor, compact_at_tokens=15_000, limits=Limits(rollover_events=70))
    result = await agent.run("The task")

    assert result.output == "done"
    first, second, third = chains(emu.requests)
    for chain in (first, second, third):
        assert_warm(chain)
    assert first[-1].prompt.messages[:-1] == first[-2].prompt.messages
    assert second[0].prompt.messages[0].text.startswith("The task")
    assert "So far, so good." in second[0].prompt.last_user
    assert list(second[0].prompt.results) == [filler(first[-2].prompt.step, 4_000)]
    assert max(exchange.input_tokens for exchange in emu.requests) < 15_500
    assert {(e.prompt.system, tuple(e.prompt.tools)) for e in emu.requests} == {(SYSTEM, ("fetch",))}
    assert len({call.cache.prefix_key for call, _ in await model_calls(client, result.id)}) == 1


async def test_a_long_conversation_is_cut_rarely(emu):
    emu.script = lambda prompt: "A summary" if is_summary(prompt) else filler(prompt.step, 2_000)
    async with make_agent(compact_at_tokens=13_000).conversation() as chat:
        for turn in range(30):
            await chat.send(f"Turn {turn}")
    assert 1 <= sum(is_summary(exchange.prompt) for exchange in emu.requests) <= 2
    assert sum(e.read for e in emu.requests) / sum(e.input_tokens for e in emu.requests) > 0.9


@pytest.mark.parametrize("vendor", MODELS)
async def test_an_overflow_error_compacts_and_goes_on(emulate, vendor):
    emu = emulate(counting(12), window=12_000)
    assert (await make_agent(fetch, vendor=vendor).run("Go")).output == "done"
    assert len(chains(emu.requests)) > 1


async def test_a_request_that_leaves_no_room_for_the_instruction_is_cut_a_step_earlier(emulate):
    measured = emulate(counting(5))
    await make_agent(fetch).run("Go")
    emu = emulate(counting(6), window=measured.requests[4].input_tokens + 20)
    assert (await make_agent(fetch).run("Go")).output == "done"
    assert [e.status for e in emu.requests if is_summary(e.prompt)] == [400, 200]


async def test_a_result_that_can_never_fit_becomes_a_note(emulate):
    emu = emulate(counting(1, size=90_000), window=12_000)
    assert (await make_agent(fetch).run("Go")).output == "done"
    assert "does not fit the context window" in emu.requests[-1].prompt.results[0]


async def test_such_a_result_becomes_a_note_after_a_resume_too(emulate):
    emu, agent = emulate(counting(1, size=90_000), window=12_000), make_agent(fetch)
    emu.fail(Fault.quota(), when=lambda exchange: exchange.prompt.step == 1)
    with pytest.raises(RunFailed) as failure:
        await agent.run("Go")
    assert (await agent.resume(failure.value.id)).output == "done"


async def test_an_overflow_that_nothing_can_mend_fails_with_the_vendors_words(emulate):
    emu = emulate(window=12_000)
    with pytest.raises(RunFailed, match="prompt is too long"):
        await make_agent().run(filler(1, 90_000))
    assert len(emu.requests) == 1


async def test_with_compaction_off_an_overflow_changes_nothing(emulate):
    emu = emulate(counting(12), window=12_000)
    with pytest.raises(RunFailed, match="prompt is too long"):
        await make_agent(fetch, compaction=False).run("Go")
    assert [exchange.status for exchange in emu.requests].count(400) == 1


async def test_a_model_that_calls_a_tool_instead_is_asked_again_without_tools_or_schema(emu):
    class Answer(BaseModel):
        n: int

    working, stubborn = counting(12, answer='{"n": 1}'), Say(calls=[Call("fetch", {"n": 99})])
    emu.script = lambda prompt: stubborn if is_summary(prompt) and prompt.tools_allowed else working(prompt)
    assert (await make_agent(fetch, compact_at_tokens=15_000, output_type=Answer).run("Go")).output.n == 1
    summaries = [exchange.prompt for exchange in emu.requests if is_summary(exchange.prompt)]
    assert [(prompt.tools_allowed, prompt.schema) for prompt in summaries] == [(True, None), (False, None)]


async def test_a_threshold_below_the_system_prompt_does_not_summarise_at_every_step(emu):
    emu.script = counting(9, size=200)
    assert (await make_agent(fetch, compact_at_tokens=2_000).run("Go")).output == "done"
    marks = [is_summary(exchange.prompt) for exchange in emu.requests]
    assert sum(marks) <= 2
    assert not any(a and b for a, b in itertools.pairwise(marks))
