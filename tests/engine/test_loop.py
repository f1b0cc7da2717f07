import asyncio
import json
import threading
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from structlog.testing import capture_logs

from tests.support.runs import (
    SYSTEM,
    assert_warm,
    fetch,
    history_bytes,
    make_agent,
    model_calls,
    raw_inputs,
    tool_loop,
)
from warmloop import Agent, HookEvent, PromptCachePolicy, ToolContext, tool
from warmloop.testing import Call, Say

pytestmark = pytest.mark.usefixtures("temporal")


async def test_twenty_steps_keep_one_key_and_read_each_previous_prompt(emu, client):
    emu.script = tool_loop(19)
    result = await make_agent(fetch).run("Go")

    assert (result.output, result.stop_reason, result.steps) == ("done", "completed", 20)
    hints = [call["cache"] for call in await raw_inputs(client, result.id)]
    assert len(hints) == 20
    assert len({hint["prefix_key"] for hint in hints}) == 1
    assert len(hints[0]["prefix_key"]) == 64
    assert hints[0]["breakpoints"] == ["tools", "system", "message:0"]
    assert hints[2]["breakpoints"] == ["tools", "system", "message:2", "message:4"]
    assert [exchange.read for exchange in emu.requests[1:]] == [e.input_tokens for e in emu.requests[:-1]]
    assert result.usage.input_tokens == sum(exchange.input_tokens for exchange in emu.requests)
    assert result.usage.cache_read_input_tokens == sum(exchange.read for exchange in emu.requests)
    assert result.usage.cache_creation_input_tokens == sum(exchange.written for exchange in emu.requests)
    assert result.usage.saved_usd > result.usage.cost_usd > 0


async def test_three_hundred_steps_keep_under_7500_bytes_of_history_each(emulate, client):
    emu = emulate(tool_loop(300), keep_bodies=False)
    result = await make_agent(fetch, max_steps=400, system_prompt=SYSTEM[:16_000]).run("Go")

    assert result.output == "done"
    assert await history_bytes(client, result.id) / 300 <= 7_500
    assert_warm(emu.requests)


async def test_caching_off_sends_no_cache_field_and_the_same_prompt(emu, client):
    emu.script = tool_loop(2)
    await make_agent(fetch).run("Go")
    result = await make_agent(fetch, prompt_cache=None).run("Go")

    on, off = emu.requests[:3], emu.requests[3:]
    assert [e.prompt.messages for e in on] == [e.prompt.messages for e in off]
    assert [e.input_tokens for e in on] == [e.input_tokens for e in off]
    for exchange in off:
        assert b"cache_control" not in exchange.body
        assert "diagnostics" not in exchange.json
        assert exchange.json["system"] == SYSTEM == on[0].prompt.system
    assert [call["cache"] for call in await raw_inputs(client, result.id)] == [None] * 3


async def test_history_can_be_left_unmarked(emu):
    emu.script = tool_loop(2)
    await make_agent(fetch, prompt_cache=PromptCachePolicy(cache_history=False)).run("Go")

    for exchange in emu.requests:
        assert "cache_control" not in json.dumps(exchange.json["messages"])
        assert "cache_control" in exchange.json["system"][-1]
        assert "cache_control" in exchange.json["tools"][-1]


@pytest.mark.parametrize(("ttl", "lifetime"), [(None, 300), (3_599, 300), (3_600, 3_600), (7_200, 3_600)])
async def test_the_result_records_the_lifetime_that_was_used(emu, client, ttl, lifetime):
    result = await make_agent(prompt_cache=PromptCachePolicy(ttl_seconds=ttl)).run("Go")

    ((call, reply),) = await model_calls(client, result.id)
    assert (call.cache.ttl_seconds, reply.cache.lifetime_seconds) == (ttl, lifetime)
    assert bool(emu.requests[0].written_long) == (lifetime == 3_600)


async def test_an_agent_needs_no_arguments(emu):
    emu.script = ["Hello"]
    assert (await Agent().run("Hi")).output == "Hello"


async def test_a_system_prompt_function_is_called_once(emu):
    calls = []

    def system():
        calls.append(1)
        return f"{SYSTEM} Call {len(calls)}."

    emu.script = tool_loop(3)
    await make_agent(fetch, system_prompt=system).run("Go")
    assert calls == [1]
    assert {exchange.prompt.system for exchange in emu.requests} == {f"{SYSTEM} Call 1."}


async def test_sync_and_async_tools_run_in_parallel_and_answer_in_call_order(emu):
    everyone = threading.Barrier(13, timeout=30)

    def zebra(n: int) -> str:
        everyone.wait()
        return f"sync {n}"

    async def apple() -> str:
        await asyncio.to_thread(everyone.wait)
        return "async"

    emu.script = [Say(calls=[Call("apple", {}), *(Call("zebra", {"n": n}) for n in range(12))]), "done"]
    await make_agent(zebra, apple).run("Go")
    assert list(emu.requests[0].prompt.tools) == ["zebra", "apple"]
    assert list(emu.requests[1].prompt.results) == ["async", *(f"sync {n}" for n in range(12))]


async def test_every_kind_of_tool_trouble_becomes_an_error_result(emu):
    def divide(a: int, b: int) -> float:
        return a / b

    def leave() -> None:
        raise SystemExit(3)

    @tool(timeout=0.05)
    async def slow() -> None:
        await asyncio.sleep(60)

    calls = [
        Call("divide", {"a": "one", "b": 1}),
        Call("divide", {"a": 1, "b": 1, "c": 1}),
        Call("divide", {"a": 1, "b": 0}),
        Call("missing", {}),
        Call("slow", {}),
        Call("leave", {}),
    ]
    emu.script = [Say(calls=calls), "done"]
    assert (await make_agent(divide, slow, leave).run("Go")).output == "done"
    results = emu.requests[1].prompt.messages[-6:]
    assert all(result.is_error for result in results)
    expected = [
        "a: Input should be a valid integer",
        "c: Extra",
        "ZeroDivisionError",
        "no tool named",
        "Timed out",
    ]
    for result, words in zip(results, [*expected, "SystemExit"], strict=True):
        assert words in result.text


async def test_a_tool_gets_typed_arguments_and_its_context(emu):
    class Place(BaseModel):
        city: str

    seen = []

    @tool
    def book(
        json: Place,
        context: ToolContext,
        _seats: Annotated[int, Field(ge=1, description="How many")] = 1,
        cabin: Literal["first", "coach"] = "coach",
    ) -> None:
        """Book a flight.

        Args:
            json: Where to.
        """
        seen.append((json, _seats, cabin, context))

    emu.script = [Say(calls=[Call("book", {"json": {"city": "Oslo"}})] * 2), "done"]
    result = await make_agent(book).run("Go", metadata={"user": 7})

    declared = emu.requests[0].json["tools"][0]
    assert declared["description"] == "Book a flight."
    assert list(declared["input_schema"]["properties"]) == ["json", "_seats", "cabin"]
    assert declared["input_schema"]["properties"]["json"]["description"] == "Where to."
    assert declared["input_schema"]["properties"]["_seats"]["description"] == "How many"
    assert seen[0][:3] == (Place(city="Oslo"), 1, "coach")
    assert (seen[0][3].run_id, seen[0][3].metadata) == (result.id, {"user": 7})
    assert seen[0][3].idempotency_key != seen[1][3].idempotency_key


async def test_max_steps_ends_a_run_with_its_reason(emu):
    emu.script = tool_loop(50)
    result = await make_agent(fetch, max_steps=3).run("Go")
    assert (result.stop_reason, result.output, len(emu.requests)) == ("max_steps", None, 3)
    assert "max_steps (3)" in result.detail


async def test_hooks_fire_in_order_and_one_that_raises_is_only_logged(emu, client):
    emu.script = tool_loop(1)
    agent, seen = make_agent(fetch), []

    async def note(context):
        seen.append(context)

    agent.hooks.on(HookEvent.LLM_REQUEST, lambda context: 1 / 0)
    for event in set(HookEvent) - {HookEvent.LLM_TEXT}:
        agent.hooks.on(event, note)
    with capture_logs() as logs:
        result = await agent.run("Go")

    order = ["llm_request", "llm_response", "tool_call", "tool_result", "llm_request", "llm_response"]
    assert [context.event for context in seen] == order
    assert seen[0].data["prefix_key"] == (await raw_inputs(client, result.id))[0]["cache"]["prefix_key"]
    assert [log["event"] for log in logs] == ["warmloop.hook_failed", "warmloop.usage"] * 2
    assert logs[-1]["cache_read_input_tokens"] == emu.requests[1].read


@pytest.mark.parametrize(
    ("stop", "reason"), [("refusal", "refusal"), ("length", "max_tokens"), ("overflow", "max_tokens")]
)
async def test_an_unfinished_reply_is_no_answer_and_runs_no_tool(emu, stop, reason):
    ran = []
    emu.script = [Say("Half of", calls=[Call("act", {})], stop=stop)]
    result = await make_agent(tool(name="act")(lambda: ran.append(1))).run("Go")
    assert (result.stop_reason, result.output, result.partial_output, ran) == (reason, None, "Half of", [])


async def test_a_cut_reply_is_asked_for_once_more_with_room_unless_the_user_set_the_limit(emu):
    emu.script = lambda prompt: Say("Half", stop="length") if len(emu.requests) % 2 else "Whole"
    assert (await make_agent().run("Go")).output == "Whole"
    assert emu.requests[1].json["max_tokens"] > emu.requests[0].json["max_tokens"]
    assert (await make_agent(max_output_tokens=500).run("Go")).stop_reason == "max_tokens"
    assert len(emu.requests) == 3


async def test_a_paused_turn_is_sent_back_as_it_is(emu):
    emu.script = [Say("Searching", stop="pause"), "done"]
    assert (await make_agent().run("Go")).output == "done"
    assert emu.requests[1].prompt.messages[-1].role == "assistant"


@pytest.mark.parametrize("vendor", ["anthropic", "openai", "gemini"])
async def test_repeated_call_ids_are_made_unique(emu, client, vendor):
    twice = Say(calls=[Call("fetch", {"n": n}, id="call_0") for n in range(2)])
    emu.script = [twice, twice, "done"]
    result = await make_agent(fetch, vendor=vendor).run("Go")
    ids = [call.id for _, reply in await model_calls(client, result.id) for call in reply.message.tool_calls]
    assert (result.output, len(set(ids))) == ("done", 4)
