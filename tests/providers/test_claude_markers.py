"""Markers and lifetimes for Claude, on every route that leads to it."""

import re

import anthropic
import pytest

from tests.providers.talk import both_ways, loop
from warmloop.cache.planner import ping_limit
from warmloop.providers import AnthropicProvider
from warmloop.providers.errors import TransientError
from warmloop.records.pauses import Pauses
from warmloop.testing import Fault, Say

both_routes = pytest.mark.parametrize("name", ["anthropic", "openrouter"])


def markers(exchange):
    return re.findall(r'"cache_control":(\{[^}]*\})', exchange.body.decode())


def cloud(emulator, platform):
    url = emulator.base_url("anthropic")
    if platform == "bedrock":
        client = anthropic.AsyncAnthropicBedrock(
            api_key="made-up-token", aws_region="us-east-1", base_url=url
        )
        return AnthropicProvider(client=client), "us.anthropic.claude-sonnet-5-6"
    client = anthropic.AsyncAnthropicVertex(
        access_token="made-up-token", project_id="p", region="global", base_url=url
    )
    return AnthropicProvider(client=client), "claude-sonnet-5-6"


@both_ways
@pytest.mark.parametrize(("platform", "price"), [("bedrock", 2.2), ("vertex", 2.0)])
async def test_cloud_clients_cache_with_no_diagnostics_and_no_retry(
    emulator, talk, platform, price, streamed
):
    emulator.script = loop(1)
    provider, model = cloud(emulator, platform)
    chat = talk(provider, model=model, streamed=streamed)
    reply = await chat.turn()
    assert reply.message.text == "It has shipped."
    assert reply.usage.cache_read_input_tokens == emulator.requests[0].input_tokens
    assert (reply.cache_fields, chat.refusals, chat.traits.input_price) == (("cache_control",), [], price)
    assert provider.secrets() == ["made-up-token"]
    for fault in (Fault.server_error(), Fault.stream_error(), Fault.cut_stream()):
        emulator.fail(fault)
        with pytest.raises(TransientError):
            await chat.send()
    assert len(emulator.requests) == 2 + 3


@pytest.mark.parametrize("route", ["anthropic", "bedrock"])
async def test_a_step_wider_than_the_lookback_still_hits(emulator, talk, route):
    emulator.script = loop(2, width=18)
    provider, model = cloud(emulator, route) if route == "bedrock" else (route, "claude-sonnet-5-6")
    await talk(provider, model=model).turn()
    assert [seen.read for seen in emulator.requests[1:]] == [
        seen.input_tokens for seen in emulator.requests[:-1]
    ]


@both_routes
async def test_several_results_never_make_more_than_four_markers(emulator, talk, name):
    emulator.script = loop(2, width=3)
    chat = talk(name)
    await chat.turn()
    assert [len(markers(seen)) for seen in emulator.requests] == [3, 4, 4]
    everywhere = ("tools", "system", *(f"message:{i}" for i in range(-1, 99)))
    await chat.provider.create(
        chat.request(), cache=chat.hint().model_copy(update={"breakpoints": everywhere})
    )
    assert len(markers(emulator.requests[-1])) == 4


async def test_a_marker_error_nested_by_a_router_is_read_and_the_call_goes_unmarked(emulator, talk):
    raw = '{"error":{"message":"A maximum of 4 blocks with cache_control may be provided. Found 5."}}'
    emulator.fail(
        Fault.raw(
            400, {"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw}}}
        )
    )
    chat = talk("openrouter")
    assert (await chat.send()).cache_fields == ("session_id",)
    [refusal] = chat.refusals
    assert "Found 5" in str(refusal)
    assert not refusal.unsupported
    assert markers(emulator.requests[1]) == []


@both_routes
@pytest.mark.parametrize(("ttl", "lifetime"), [(None, 300), (3_599, 300), (3_600, 3_600), (86_400, 3_600)])
async def test_every_marker_has_the_one_lifetime_that_was_asked_for_in_full(
    emulator, talk, name, ttl, lifetime
):
    emulator.script = loop(1)
    chat = talk(name, ttl=ttl)
    reply = await chat.turn()
    seen = emulator.requests[-1]
    assert set(markers(seen)) == {
        '{"type":"ephemeral","ttl":"1h"}' if lifetime == 3_600 else '{"type":"ephemeral"}'
    }
    assert reply.lifetime_seconds == chat.traits.tier(ttl).seconds == lifetime
    assert reply.usage.cache_creation_long_input_tokens == seen.written_long


@both_routes
async def test_a_refused_lifetime_is_reported_as_five_minutes(emulator, talk, name):
    emulator.fail(Fault.refuse("cache_control.ttl"), times=None)
    reply = await talk(name, ttl=3_600).send()
    assert (reply.lifetime_seconds, reply.usage.cache_creation_long_input_tokens) == (300, 0)
    assert reply.usage.cache_creation_input_tokens > 0


async def test_a_router_keeps_a_conversation_on_one_upstream_and_says_which(emulator, talk):
    emulator.script = loop(3)
    chats = [talk("openrouter", session=session, ttl=3_600) for session in ("one", "two")]
    for _ in range(3):
        for chat in chats:
            assert (await chat.step()).served_by == emulator.requests[-1].upstream
        emulator.advance(500)
    assert [{reply.served_by for reply in chat.replies} for chat in chats] == [
        {"Anthropic"},
        {"Amazon Bedrock"},
    ]
    assert all(seen.read for seen in emulator.requests[2:])
    assert (
        chats[0].provider.bill(chats[0].settings, chats[0].replies[0].usage).usage.cost_usd
        == emulator.requests[0].cost
    )


@pytest.mark.parametrize("model", ["google/gemini-3.8-flash", "openai/gpt-5.4", "deepseek/deepseek-v4-pro"])
async def test_a_router_sends_no_marker_to_an_upstream_that_caches_unasked(emulator, talk, model):
    emulator.script = loop(2)
    await talk("openrouter", model=model, ttl=3_600).turn()
    assert not any(markers(seen) for seen in emulator.requests)
    assert emulator.requests[-1].read > 0


@both_ways
async def test_a_paused_turn_is_sent_back_as_it_is(emulator, talk, streamed):
    emulator.script = [Say("Searching.", stop="pause"), "Done."]
    chat = talk("anthropic", streamed=streamed)
    assert (await chat.turn()).message.text == "Done."
    last = emulator.requests[1].json["messages"][-1]
    assert (last["role"], [block["type"] for block in last["content"]]) == ("assistant", ["thinking", "text"])


@pytest.mark.parametrize(
    ("name", "cause"), [("anthropic", "system_changed"), ("openai", "prompt_cache_key_changed")]
)
async def test_the_vendor_names_the_cause_of_a_miss(emulator, talk, name, cause):
    emulator.script = [Say("Yes.", thinking=False)]
    chat = talk(name)
    assert (await chat.turn()).diagnostic == ""
    chat.system += " Be brief."
    assert (await chat.turn("And now?")).diagnostic == cause


async def test_a_ping_with_a_thinking_budget_keeps_it_and_is_priced_as_if_it_were_spent(emulator, talk):
    chat = talk("anthropic", model="claude-haiku-4-5", reasoning_effort="high")
    await chat.send()
    await chat.send(ping=True)
    real, ping = emulator.requests
    assert real.json["thinking"] == ping.json["thinking"] == {"type": "enabled", "budget_tokens": 12_000}
    assert (ping.ping, ping.json["max_tokens"], ping.read) == (True, 12_001, real.input_tokens)
    assert chat.traits.ping_overhead_tokens == 12_001 * 5
    tier = chat.traits.tiers[0]
    assert [ping_limit(chat.traits, tier, size, "approval", Pauses()) for size in (50_000, 150_000)] == [0, 2]
