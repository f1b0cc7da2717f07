"""Keys, breakpoints, retention and chains on OpenAI, Azure and compatible servers."""

import json
from collections import Counter
from itertools import pairwise

import pytest

from tests.providers.talk import both_ways, loop
from warmloop.testing import Fault, Say


def cache_fields(exchange):
    return {key: value for key, value in exchange.json.items() if "cache" in key}


@pytest.mark.parametrize("context", [False, True], ids=["plain", "with a changing context"])
async def test_five_turns_read_their_history_and_write_only_what_is_new(emulator, talk, context):
    chat = talk("openai", model="gpt-5.6-sol")
    assert not chat.traits.transient_tail
    for turn in range(5):
        await chat.turn(f"Question {turn}." + f" It is 12:0{turn}." * context)
    for (before, after), reply in zip(pairwise(emulator.requests), chat.replies[1:], strict=True):
        assert after.read == before.input_tokens
        assert reply.usage.cache_creation_input_tokens == after.input_tokens - before.input_tokens
    body = emulator.requests[-1].json
    assert (body["store"], body["input"][0]["role"], "instructions" in body) == (False, "developer", False)
    assert body["prompt_cache_key"] == chat.hint().prefix_key


async def test_a_busy_key_spreads_over_stable_shards(emulator, talk):
    chat = talk("openai", model="gpt-5.4", key_shards=4, system="Be brief.")
    for session in [*range(50), *range(50)]:
        await chat.send(session=f"conversation-{session}")
    keys = [seen.json["prompt_cache_key"] for seen in emulator.requests]
    assert keys[:50] == keys[50:]
    assert len(set(keys)) == 4
    assert max(Counter(keys[:50]).values()) < 25
    assert {len(key) for key in keys} == {64}


@pytest.mark.parametrize(("ttl", "lifetime"), [(None, 1_800), (43_199, 1_800), (43_200, 43_200)])
async def test_twelve_hours_is_bought_only_when_asked_for_in_full(emulator, talk, ttl, lifetime):
    reply = await talk("openai", ttl=ttl).send()
    assert reply.lifetime_seconds == lifetime
    assert reply.usage.cache_creation_long_input_tokens == emulator.requests[0].written_long
    assert bool(emulator.requests[0].written_long) == (lifetime == 43_200)


@pytest.mark.parametrize(("ttl", "hit"), [(None, False), (3_600, True)])
async def test_a_long_lifetime_becomes_retention_on_an_older_azure_model(emulator, talk, ttl, hit):
    emulator.deployments["support"] = "gpt-5.4"
    chat = talk("azure", model_family="gpt-5.4", ttl=ttl)
    assert (await chat.send()).lifetime_seconds == chat.traits.tier(ttl).seconds
    emulator.advance(1_200)
    assert bool((await chat.send()).usage.cache_read_input_tokens) == hit
    assert emulator.requests[0].json.get("prompt_cache_retention") == ("24h" if hit else None)


@pytest.mark.parametrize("name", ["azure", "openai-compatible"])
async def test_a_deployment_gets_no_cache_field_until_its_family_is_named(emulator, talk, name):
    assert (await talk(name, model="gpt-5.6-sol", ttl=43_200).send()).cache_fields == ()
    assert cache_fields(emulator.requests[0]) == {}
    named = await talk(name, model="gpt-5.6-sol", model_family="gpt-5.6-sol").send()
    assert named.cache_fields == ("prompt_cache_key", "prompt_cache_breakpoint")


async def test_a_compatible_server_gets_the_tenant_and_never_the_salt(emulator, talk):
    chat = talk("openai-compatible", salt="tenant-a")
    await chat.send()
    assert cache_fields(emulator.requests[0]) == {"cache_salt": chat.tenant}
    assert b"tenant-a" not in emulator.requests[0].body


async def test_no_counts_is_not_reported_as_a_miss(emulator, talk):
    emulator.report_cache_counts = False
    assert not (await talk("openai-compatible").send()).cache_reported


async def test_a_refused_prewarm_leaves_the_shortest_real_request(emulator, talk):
    emulator.fail(Fault.refuse("prompt_cache_options.prewarm"), times=None)
    chat = talk("openai")
    await chat.send()
    await chat.send(ping=True)
    ping = emulator.requests[-1]
    assert (ping.json["max_output_tokens"], ping.read) == (16, emulator.requests[0].input_tokens)


@both_ways
async def test_calls_are_chained_within_a_turn_and_survive_a_lost_chain(emulator, talk, streamed):
    emulator.script = loop(3)
    chat = talk("openai", chain_responses=True, streamed=streamed)
    first = await chat.step()
    await chat.step()
    emulator.forget_responses()
    await chat.turn()
    await chat.turn("And when?")
    chained = ["previous_response_id" in seen.json for seen in emulator.requests]
    assert chained == [False, True, True, False, True, False]
    second = emulator.requests[1].json
    assert second["previous_response_id"] == first.message.response_id
    assert [item["type"] for item in second["input"]] == ["function_call_output"]
    assert all(
        seen.read and not seen.dropped_reasoning for seen in emulator.requests[1:] if seen.status == 200
    )


@both_ways
async def test_deepseek_gets_its_reasoning_back_and_a_schema_in_words(emulator, talk, streamed):
    emulator.script = loop(2)
    schema = '{"type":"object","properties":{}}'
    chat = talk("openai-compatible", model="deepseek-flash", streamed=streamed, output_schema=schema)
    await chat.step()
    chat.messages[1] = chat.messages[1].model_copy(update={"native": ""})
    assert (await chat.turn()).usage.cache_read_input_tokens > 0
    body = emulator.requests[-1].json
    assert [bool(m["reasoning_content"]) for m in body["messages"] if m["role"] == "assistant"] == [
        False,
        True,
    ]
    assert body["response_format"] == {"type": "json_object"}
    assert body["messages"][0]["content"].endswith(schema)


async def test_dropped_reasoning_is_reported(emulator, talk):
    emulator.script = [Say("Yes.")]
    chat = talk("openai", cache=False)
    await chat.turn()
    chat.system += " Be brief."
    assert (await chat.turn("And now?")).diagnostic == "reasoning dropped: prefix_mismatch"
    assert json.loads(chat.messages[1].native)[0]["encrypted_content"]
