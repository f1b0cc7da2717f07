"""What the engine adds to a provider: fail-open that lasts, tenants, retries and a user's own provider."""

import re

import pytest

from tests.support.runs import SYSTEM, assert_warm, fetch, make_agent, model_calls, serving, tool_loop
from warmloop import Budget, Limits, LLMProvider, Prices, PromptCachePolicy, RunFailed, Usage
from warmloop.providers.base import Reply
from warmloop.records.messages import Message, ToolCall
from warmloop.testing import Call, Fault, Say

pytestmark = pytest.mark.usefixtures("temporal")

SIX = {
    "anthropic": {},
    "openai": {},
    "azure": {"model": "gpt-5.6-sol", "model_family": "gpt-5.6-sol"},
    "openrouter": {"model": "anthropic/claude-sonnet-5.5"},
    "gemini": {},
    "openai-compatible": {"model": "qwen"},
}


def agent_on(vendor, *tools, **config):
    return make_agent(*tools, vendor=vendor, **SIX[vendor] | config)


@pytest.mark.parametrize("vendor", SIX)
async def test_a_tool_loop_is_warm_and_its_usage_is_the_vendors(emu, vendor):
    emu.script = tool_loop(3)
    result = await agent_on(vendor, fetch).run("Go")
    assert result.output == "done"
    assert_warm(emu.requests)
    assert result.usage.input_tokens == sum(exchange.input_tokens for exchange in emu.requests)
    assert result.usage.cache_read_input_tokens == sum(exchange.read for exchange in emu.requests)
    assert (result.usage.cost_usd is None) == (vendor == "openai-compatible")


@pytest.mark.parametrize(
    ("vendor", "field"),
    [
        ("anthropic", "cache_control"),
        ("anthropic", "diagnostics"),
        *(
            (vendor, f"prompt_cache_{name}")
            for vendor in ("openai", "azure")
            for name in ("key", "breakpoint", "options")
        ),
        ("openrouter", "cache_control"),
        ("openrouter", "session_id"),
        ("openai-compatible", "cache_salt"),
    ],
)
async def test_a_refused_field_costs_one_request_a_run_on_any_worker(emu, client, vendor, field):
    emu.script, policy = tool_loop(3), PromptCachePolicy(key_salt="a", ttl_seconds=43_200)
    emu.fail(Fault.refuse(field), times=None)
    emu.fail(Fault.quota(), when=lambda exchange: exchange.prompt.step == 2)
    agent = agent_on(vendor, fetch, prompt_cache=policy)
    with pytest.raises(RunFailed) as failure:
        await agent.run("Go")
    # A new worker, which knows only what history says.
    assert (await agent.resume(failure.value.id)).output == "done"

    assert [field.encode() in exchange.body for exchange in emu.requests] == [True] + [False] * 5
    (_, first), *later = await model_calls(client, failure.value.id)
    (drop,) = first.cache.dropped
    assert drop.field == field
    assert field in drop.reason
    assert all(call.cache.omit == (field,) and not reply.cache.dropped for call, reply in later)
    assert len({exchange.prompt.system for exchange in emu.requests}) == 1


async def test_an_unsupported_field_is_remembered_across_runs_and_still_reported(emu, client):
    emu.fail(Fault.refuse("prompt_cache_key"), times=None)
    agent = agent_on("azure")
    async with serving(client, agent):
        results = [await client.result(await client.submit(agent.name, "Go")) for _ in range(2)]
    assert len(emu.requests) == 3
    ((_, reply),) = await model_calls(client, results[1].id)
    assert [drop.field for drop in reply.cache.dropped] == ["prompt_cache_key"]


@pytest.mark.parametrize("vendor", SIX)
async def test_tenants_share_nothing_and_their_salts_are_never_sent(emu, vendor):
    def salted(salt):
        return agent_on(vendor, fetch, prompt_cache=PromptCachePolicy(key_salt=salt))

    for own, submitted in [
        ("salt-a", ""),
        ("salt-b", ""),
        ("", "salt-a"),
        ("salt-a", "salt-b"),
        ("salt-a", ""),
    ]:
        await salted(own).run("Go", key_salt=submitted)
    assert [bool(exchange.read) for exchange in emu.requests] == [False] * 4 + [True]
    assert not any(b"salt-" in exchange.body or "salt-" in str(exchange.headers) for exchange in emu.requests)
    assert all(exchange.prompt.system.endswith(SYSTEM) for exchange in emu.requests)


async def test_sub_agents_inherit_the_tenant(emu):
    child = make_agent()
    emu.script = lambda p: (
        Say(calls=[Call(child.name, {"prompt": "Go"})]) if p.tools and not p.step else "done"
    )
    parent = make_agent(child)
    for salt in "aba":
        await parent.run("Go", key_salt=salt)
    assert [bool(exchange.read) for exchange in emu.requests if not exchange.prompt.tools] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("vendor", ["anthropic", "openai", "gemini", "openrouter"])
async def test_transient_faults_are_retried_once_each_with_the_same_bytes(emu, vendor):
    emu.script = tool_loop(2)
    for step, fault in enumerate([Fault.server_error(), Fault.cut_stream(clean=True), Fault.disconnect()]):
        emu.fail(fault, when=lambda exchange, step=step: exchange.prompt.step == step)
    assert (await agent_on(vendor, fetch).run("Go")).output == "done"
    bodies = [exchange.body for exchange in emu.requests]
    assert (len(bodies), bodies[::2]) == (6, bodies[1::2])


async def test_the_vendors_delay_is_obeyed(emu):
    emu.fail(Fault.rate_limit(retry_after=2))
    await make_agent().run("Go")
    assert emu.requests[1].at - emu.requests[0].at >= 2


@pytest.mark.parametrize("fault", [Fault.bad_key(), Fault.quota(), Fault.bad_request("No such thing")])
async def test_a_permanent_error_fails_at_once(emu, fault):
    emu.fail(fault, times=None)
    with pytest.raises(RunFailed) as failure:
        await make_agent().run("Go")
    assert (failure.value.kind, len(emu.requests)) == ("PermanentError", 1)


async def test_replies_that_are_billed_and_unusable_get_three_tries(emu):
    emu.script = [Say(stop="malformed")]
    with pytest.raises(RunFailed, match="gave up at attempt 3"):
        await agent_on("gemini").run("Go")


async def test_a_model_call_that_hangs_is_sent_again(emu):
    emu.hold()
    assert (await make_agent(limits=Limits(model_timeout=3)).run("Go")).stop_reason == "completed"
    assert emu.requests[0].body == emu.requests[-1].body


async def test_a_lost_response_chain_falls_back_to_the_transcript(emu):
    def forget(n: int) -> str:
        if n == 1:
            emu.forget_responses()
        return "ok"

    emu.script = tool_loop(3, "forget")
    assert (await agent_on("openai", forget, chain_responses=True).run("Go")).output == "done"
    assert ["previous_response_id" in e.json for e in emu.requests] == [False, True, True, False, True]


class Plain(LLMProvider):
    async def create(self, request):
        calls = () if len(request.messages) > 1 else (ToolCall(id="", name="fetch", arguments='{"n": 1}'),)
        message = Message(role="assistant", content=(f"{len(request.messages)} messages",), tool_calls=calls)
        return Reply(
            message=message,
            stop="tool_use" if calls else "end",
            usage=Usage(input_tokens=1_000, output_tokens=10),
        )


class Hinted(Plain):
    hints = ()

    async def create(self, request, *, cache=None):
        self.hints += (cache,)
        return await super().create(request)


async def test_a_users_provider_works_with_or_without_the_hint():
    plain, hinted = await make_agent(fetch, own=Plain()).run("Go"), Hinted()
    assert (plain.output, plain.usage.cost_usd) == ("3 messages", None)
    priced = make_agent(fetch, own=hinted, prices=Prices(input=1, output=10), budget=Budget(usd=1))
    assert (await priced.run("Go")).usage.cost_usd == pytest.approx(0.0022)
    assert [bool(re.fullmatch("[0-9a-f]{64}", hint.prefix_key)) for hint in hinted.hints] == [True, True]
