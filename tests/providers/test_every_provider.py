"""One contract for all six providers, through the real SDKs against the emulator."""

import json
from itertools import pairwise

import pytest

from tests.providers.talk import both_ways, every_provider, loop, user, without
from warmloop.providers import make_provider
from warmloop.providers.base import Started
from warmloop.providers.errors import ContextOverflow, PermanentError, TransientError
from warmloop.records.messages import Media, Message, ToolCall
from warmloop.testing import Call, Fault, Say
from warmloop.testing.contract import check_provider

CACHE_WORDS = ("cache", "diagnostics", "session_id")
IMAGE = Media.from_bytes(b"\x89PNG not really", "image/png")
PDF = Media.from_bytes(b"%PDF not really", "application/pdf", "terms.pdf")
OPENAI_FIELDS = [
    "prompt_cache_key",
    "prompt_cache_breakpoint",
    "prompt_cache_options",
    "prompt_cache_options.ttl",
    "prompt_cache_options.comparison_response_id",
]
REFUSALS = [
    *(("anthropic", {}, field) for field in ("cache_control", "cache_control.ttl", "diagnostics")),
    *((name, {}, field) for name in ("openai", "azure") for field in OPENAI_FIELDS),
    ("openai", {"model": "gpt-5.4"}, "prompt_cache_retention"),
    ("azure", {"model_family": "gpt-5.4"}, "prompt_cache_retention"),
    *(("openrouter", {}, field) for field in ("cache_control", "cache_control.ttl", "session_id")),
    ("openrouter", {"model": "openai/gpt-5.6-sol"}, "prompt_cache_breakpoint"),
    ("openai-compatible", {}, "cache_salt"),
]


@every_provider
@both_ways
async def test_a_tool_loop_reads_the_previous_prompt_from_cache(emulator, talk, name, streamed):
    emulator.script = loop(3, width=2)
    chat = talk(name, streamed=streamed)
    assert (await chat.turn()).message.text == "It has shipped."
    assert [reply.stop for reply in chat.replies] == ["tool_use"] * 3 + ["end"]
    for before, after in pairwise(emulator.requests):
        assert after.read >= before.input_tokens - 16
    for reply, seen in zip(chat.replies, emulator.requests, strict=True):
        usage = reply.usage
        counts = usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens
        assert counts == (seen.input_tokens, seen.read, seen.output_tokens)
        assert usage.cache_creation_input_tokens == (0 if chat.traits.tiers == () else seen.written)
        assert reply.cache_reported


@every_provider
async def test_a_stream_starts_then_gives_text_then_the_reply(emulator, talk, name):
    emulator.script = [Say("Größe 17 ist unterwegs \U0001f69a\u2028und kommt morgen.")]
    chat = talk(name)
    reply = await chat.send()
    first, *deltas, last = chat.events
    assert isinstance(first, Started)
    assert len(deltas) > 1
    assert "".join(deltas) == last.message.text == emulator.script[0].text
    assert reply.message.response_id


@both_ways
@pytest.mark.parametrize(("name", "settings", "field"), REFUSALS)
async def test_a_refused_field_alone_is_dropped_for_one_extra_request(
    emulator, talk, name, settings, field, streamed
):
    emulator.script = loop(2)
    options = {"streamed": streamed, "ttl": 43_200, "salt": "tenant", **settings}
    healthy = await talk(name, **options).turn()
    emulator.fail(Fault.refuse(field), times=None)
    chat = talk(name, **options)
    reply = await chat.turn()
    assert reply.message.text == "It has shipped."
    assert [(refusal.field, refusal.unsupported) for refusal in chat.refusals] == [(field, True)]
    assert field.rpartition(".")[2] in str(chat.refusals[0])
    assert len(emulator.requests) == 3 + 4
    kept = {name for name in healthy.cache_fields if name != field and not name.startswith(f"{field}.")}
    assert set(reply.cache_fields) == kept


@every_provider
async def test_a_refusal_of_a_field_that_was_not_sent_is_permanent(emulator, talk, name):
    emulator.fail(Fault.bad_request("cache_control, prompt_cache_key, session_id, cache_salt, cachedContent"))
    with pytest.raises(PermanentError):
        await talk(name, cache=False).send()
    assert len(emulator.requests) == 1


@every_provider
@both_ways
async def test_two_salts_share_no_entry(emulator, talk, name, streamed):
    for salt in ("tenant-a", "tenant-b", "tenant-a"):
        await talk(name, salt=salt, streamed=streamed).send()
    first, other, again = emulator.requests
    assert (first.read, other.read) == (0, 0)
    assert again.read > 0.9 * again.input_tokens


@every_provider
async def test_runs_with_different_questions_share_the_system_prompt(emulator, talk, name):
    await talk(name).send()
    await talk(name, question="And order 18?").send()
    assert emulator.requests[1].read > 0.95 * emulator.requests[1].input_tokens


@every_provider
async def test_without_a_hint_no_cache_field_is_sent_and_the_prompt_is_the_same(emulator, talk, name):
    emulator.script = loop(2)
    chat = talk(name, ttl=43_200, salt="tenant")
    await chat.step()
    await chat.send()
    chat.cache = False
    assert (await chat.send()).cache_fields == ()
    cached, plain = emulator.requests[-2:]
    assert not any(word in plain.body.decode().lower() for word in CACHE_WORDS)
    assert (plain.prompt.system, plain.prompt.messages) == (cached.prompt.system, cached.prompt.messages)
    assert (
        name == "gemini"
        or json.dumps(chat.system) + ("," if name == "anthropic" else "}") in plain.body.decode()
    )


@pytest.mark.parametrize("name", ["anthropic", "openai", "azure", "openrouter"])
async def test_without_history_only_the_head_is_written(emulator, talk, name):
    emulator.script = loop(2)
    await talk(name, history=False).turn()
    first, *later = emulator.requests
    assert [(seen.read, seen.written) for seen in later] == [(first.written, 0)] * 2


@every_provider
@both_ways
async def test_signed_reasoning_goes_back_untouched_into_the_next_turn(emulator, talk, name, streamed):
    emulator.script = loop(1)
    chat = talk(name, streamed=streamed, reasoning_effort="high")
    await chat.turn()
    await chat.turn("And when?")
    before, after = emulator.requests[-2:]
    assert after.read >= before.input_tokens - 16
    assert after.dropped_reasoning == 0
    signatures = [block.signature for block in after.prompt.blocks if block.signature]
    assert len(signatures) == (0 if name == "openai-compatible" else 2)


@every_provider
@both_ways
async def test_key_order_survives_a_store_that_sorts_keys(emulator, talk, name, streamed):
    emulator.script = [Say(calls=[Call("find", {"z": "last", "a": 1})]), "Done."]
    await talk(name, streamed=streamed).turn()
    body = emulator.requests[-1].body.decode().replace("\\", "")
    assert '{"z":"last","a":1}' in body
    assert '{"z":{"type":"string"},"a":{"type":"integer"}}' in body


@every_provider
async def test_ids_that_the_engine_replaced_are_the_ones_sent_back(emulator, talk, name):
    emulator.script = [Say(calls=[Call("find", id="same"), Call("find", id="same")]), "Done."]
    chat = talk(name)
    said = (await chat.send()).message
    calls = tuple(call.model_copy(update={"id": f"own_{i}"}) for i, call in enumerate(said.tool_calls))
    results = [Message(role="tool", call_id=call.id, name="find", content=("ok",)) for call in calls]
    chat.messages += [said.model_copy(update={"tool_calls": calls}), *results]
    await chat.send()
    _, asked, *answered = emulator.requests[-1].prompt.messages
    assert [call.id for call in asked.calls] == [result.call_id for result in answered] == ["own_0", "own_1"]


@every_provider
async def test_a_foreign_transcript_with_blanks_and_odd_calls_is_accepted(emulator, talk, name):
    calls = (
        ToolCall(id="functions.find:0", name="find", arguments='{"z": '),
        ToolCall(id="x" * 90, name="find", arguments="[]"),
    )
    chat = talk(name)
    chat.messages = [
        user(""),
        user(" \n", "half a pair: \ud83d"),
        Message(role="assistant"),
        Message(role="assistant", content=("Looking.",), tool_calls=calls),
        Message(role="tool", call_id=calls[0].id, name="find", is_error=True),
        Message(role="tool", call_id=calls[1].id, name="find", content=("found",)),
        user("Hurry."),
        Message(role="assistant", content=("One moment. ",)),
    ]
    assert (await chat.send()).stop == "end"
    shown = " ".join(message.text for message in emulator.requests[-1].prompt.messages)
    assert all(text in shown for text in ("half a pair: \ufffd", "Looking.", "found", "Hurry."))


@every_provider
async def test_images_and_pdfs_reach_the_model_and_stay_cached(emulator, talk, name):
    emulator.script = loop(2, width=2)
    chat = talk(name)
    chat.messages = [user("Compare these.", IMAGE, PDF)]
    await chat.turn(result=("See the scan.", IMAGE, PDF))
    before, last = emulator.requests[-2:]
    shown = [kind for message in last.prompt.messages for kind in message.media]
    assert shown == ["image/png", "application/pdf"] * 5
    assert last.read >= before.input_tokens - 16


@every_provider
async def test_forbidding_calls_keeps_the_tools(emulator, talk, name):
    await talk(name).send(forbid_tools=True)
    prompt = emulator.requests[0].prompt
    assert (prompt.tools, prompt.tools_allowed) == (["find"], False)


@every_provider
async def test_an_output_schema_goes_through_the_vendors_own_feature(emulator, talk, name):
    chat = talk(name, output_schema='{"type":"object","properties":{"late":{"type":"boolean"}}}')
    await chat.send()
    prompt = emulator.requests[0].prompt
    assert prompt.schema["properties"] == {"late": {"type": "boolean"}}
    assert prompt.system == chat.system


@every_provider
async def test_extra_fields_are_merged_but_cannot_replace_the_transcript(emulator, talk, name):
    await talk(name, extra_body='{"metadata":{"user_id":"7"},"generationConfig":{"seed":1}}').send()
    body = emulator.requests[0].json
    assert body["metadata"] == {"user_id": "7"}
    assert len(body["generationConfig"]) == (2 if name == "gemini" else 1)
    with pytest.raises(PermanentError, match="may not set messages"):
        await talk(name, extra_body='{"messages":[]}').send()


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("anthropic", "claude-sonnet-4-6"),
        ("openrouter", "anthropic/claude-sonnet-4.6"),
        ("openai", "gpt-5.4"),
        ("gemini", "gemini-3.8-flash"),
    ],
)
async def test_a_transient_tail_costs_no_hit_where_it_is_promised(emulator, talk, name, model):
    emulator.script = loop(3)
    chat = talk(name, model=model)
    assert chat.traits.transient_tail
    for minute in range(3):
        await chat.step(tail=f"It is 12:0{minute}.")
    assert [seen.prompt.last_user for seen in emulator.requests] == [f"It is 12:0{m}." for m in range(3)]
    for before, after in pairwise(emulator.requests):
        assert after.read >= before.input_tokens - chat.traits.slack_tokens - 8


@every_provider
@both_ways
@pytest.mark.parametrize("stop", ["length", "refusal"])
async def test_an_unfinished_reply_runs_no_call_and_can_be_followed(emulator, talk, name, streamed, stop):
    emulator.script = [Say("Partly", [Call("find")], stop=stop), "Done."]
    chat = talk(name, streamed=streamed)
    reply = await chat.step()
    assert (reply.stop, reply.message.tool_calls) == (stop, ())
    assert reply.detail
    assert (await chat.turn("Go on.")).message.text == "Done."


@every_provider
@both_ways
async def test_an_empty_reply_can_be_followed(emulator, talk, name, streamed):
    emulator.script = [Say(""), "Done."]
    chat = talk(name, streamed=streamed, reasoning_effort="low")
    assert (await chat.turn()).message.text == ""
    assert (await chat.turn("Well?")).message.text == "Done."


@every_provider
@both_ways
async def test_each_fault_has_its_class_and_costs_one_request(emulator, talk, name, streamed):
    chat = talk(name, streamed=streamed)
    transient = (
        "overloaded",
        "server_error",
        "disconnect",
        "lost_reply",
        "cut_stream",
        "stream_error",
        "error_in_200",
    )
    faults = [(getattr(Fault, kind)(), TransientError) for kind in transient]
    faults += [(Fault.cut_stream(clean=True), TransientError), (Fault.overflow(), ContextOverflow)]
    faults += [
        (getattr(Fault, kind)(), PermanentError)
        for kind in ("quota", "bad_key", "unknown_model", "bad_request")
    ]
    for sent, (fault, error) in enumerate(faults, 1):
        emulator.fail(fault)
        with pytest.raises(error):
            await chat.send()
        assert len(emulator.requests) == sent, fault
    emulator.fail(Fault.rate_limit(retry_after=34))
    with pytest.raises(TransientError) as limited:
        await chat.send()
    assert limited.value.retry_after == 34


@pytest.mark.parametrize("name", ["anthropic", "gemini"])
@pytest.mark.parametrize("fault", [Fault.cut_stream(clean=True), Fault.stream_error()])
async def test_a_cut_stream_reports_what_it_is_known_to_have_used(emulator, talk, name, fault):
    emulator.fail(fault)
    with pytest.raises(TransientError) as cut:
        await talk(name).send()
    assert cut.value.usage.input_tokens == emulator.requests[0].input_tokens


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("anthropic", {}),
        ("anthropic", {"reasoning_effort": "high"}),
        ("anthropic", {"output_schema": '{"type":"object","properties":{}}'}),
        ("openai", {}),
        ("azure", {}),
        ("openrouter", {}),
    ],
)
async def test_a_ping_renews_the_entry_of_the_last_request(emulator, talk, name, settings):
    emulator.script = loop(2)
    chat = talk(name, **settings)
    await chat.step()
    await chat.send()
    tier = chat.traits.tiers[0]
    assert tier.renews
    emulator.advance(tier.seconds - 15)
    pinged = await chat.send(ping=True)
    emulator.advance(tier.seconds - 15)
    await chat.send()
    real, ping, later = emulator.requests[-3:]
    assert ping.ping
    assert pinged.usage.output_tokens <= chat.traits.ping_overhead_tokens
    assert (ping.read, ping.written) == (later.read, later.written) == (real.input_tokens, 0)
    free = ("stream", "stream_options", "max_tokens", "prewarm")
    assert without(ping.json, *free) == without(real.json, *free)


@every_provider
async def test_the_built_in_providers_pass_the_published_contract(emulator, talk, name):
    emulator.script = [Say(calls=[Call("find_order", {"order_id": "17"})]), "Shipped."]
    provider = make_provider(name)
    await check_provider(provider, provider.default_model or "local")
    assert len(emulator.requests) == 5
