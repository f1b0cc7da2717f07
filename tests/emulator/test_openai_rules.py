import openai
import pytest

from tests.emulator.talks import Azure, Chat, Responses, tokens
from warmloop.testing import Call, Fault, Say

MODEL = "gpt-6.2-sol"
LOOP = [Say(calls=[Call("look")]), "Done."]


def said(role, words, mark=None):
    part = {"type": "input_text", "text": words}
    if mark is not None:
        part["prompt_cache_breakpoint"] = {"mode": "explicit"} | ({"ttl": mark} if mark else {})
    return {"role": role, "content": [part]}


@pytest.fixture
def send(emu):
    """Sends these items, and gives (read, written, written for twelve hours)."""
    client = Responses(emu, MODEL).client

    def send(*items, cache=None, **options):
        request = {"model": MODEL, "input": list(items)} | ({"prompt_cache_options": cache} if cache else {})
        send.reply = client.responses.create(**request | options)
        details = send.reply.usage.input_tokens_details
        tiers = details.cache_write_tokens_details
        return details.cached_tokens, details.cache_write_tokens, tiers.ttl_12h_tokens if tiers else 0

    return send


@pytest.mark.parametrize(("mark", "read"), [(None, 0), ("", 2000)])
def test_another_question_reads_the_system_prompt_only_if_it_was_marked(send, mark, read):
    system = said("developer", tokens(2000), mark)
    assert send(system, said("user", "one?")) == (0, 2001, 0)
    assert send(system, said("user", "two?")) == (read, 2001 - read, 0)


def test_explicit_mode_writes_and_reads_at_markers_only(send):
    explicit, long = {"mode": "explicit"}, tokens(2000)
    assert send(said("user", long), cache=explicit) == (0, 0, 0)
    assert send(said("user", long, ""), said("user", "more"), cache=explicit) == (0, 2000, 0)
    assert send(said("user", long), said("user", "more", ""), cache=explicit) == (0, 2001, 0)


def test_keys_share_nothing_and_small_prompts_are_not_cached(send):
    reads = [send(said("user", tokens(1024)), prompt_cache_key=key)[0] for key in "aba"]
    assert reads == [0, 0, 1024]
    assert send(said("user", tokens(1023))) == (0, 0, 0)


def test_a_token_is_billed_once_at_the_longest_lifetime_that_covers_it(send):
    assert send(said("user", tokens(2000, "a"), "12h"), said("user", tokens(3000), "30m")) == (0, 5000, 2000)
    assert send(said("user", tokens(2000, "b"), "30m"), said("user", tokens(3000), "12h")) == (0, 5000, 5000)


def test_twelve_hours_over_a_live_entry_writes_it_again(emu, send):
    question = said("user", tokens(2000))
    send(question)
    assert send(question, cache={"ttl": "12h"}) == (0, 2000, 2000)
    emu.advance(12 * 3600 - 1)
    assert send(question) == (2000, 0, 0)
    emu.advance(1800)
    assert send(question) == (0, 2000, 0)


def test_a_prewarm_writes_without_output(emu, send):
    assert send(said("user", tokens(2000)), cache={"prewarm": True}) == (0, 2000, 0)
    assert (send.reply.output, send.reply.usage.output_tokens, emu.requests[0].ping) == ([], 0, True)


@pytest.mark.parametrize(("model", "read"), [("gpt-6.1-sol", 2001), (MODEL, 0)])
def test_instructions_are_never_cached_from_6_2(send, model, read):
    reads = [send(said("user", "one?"), instructions=tokens(2000), model=model)[0] for _ in range(2)]
    assert reads == [0, read]


@pytest.mark.parametrize(("model", "read"), [("gpt-5.4", 2944), ("gpt-5.5", 2048)])
def test_older_models_share_any_prefix_in_intervals_and_charge_no_write(send, model, read):
    assert send(said("user", tokens(3000) + "one?"), model=model) == (0, 0, 0)
    assert send(said("user", tokens(3000) + "two?"), model=model) == (read, 0, 0)


@pytest.mark.parametrize(
    ("item", "options", "param"),
    [
        (said("user", "a", ""), {"model": "gpt-5.5"}, "prompt_cache_breakpoint"),
        (said("user", "a"), {"model": "gpt-5.5", "cache": {"ttl": "30m"}}, "prompt_cache_options"),
        (said("user", "a"), {"prompt_cache_retention": "in_memory"}, "prompt_cache_retention"),
        (said("user", "a"), {"prompt_cache_key": "k" * 65}, "prompt_cache_key"),
        (said("assistant", "a", ""), {}, "input[0].content[0].prompt_cache_breakpoint"),
        (said("user", "a"), {"previous_response_id": "resp_1"}, "previous_response_id"),
        (said("user", "a"), {"max_output_tokens": 15}, "max_output_tokens"),
        (said("user", "a"), {"reasoning": {"effort": "none"}}, "reasoning.effort"),
    ],
)
def test_bad_requests_name_their_parameter(send, item, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        send(item, **options)
    assert raised.value.param == param


def test_a_chain_is_the_same_prompt_until_it_is_forgotten(emu, send):
    emu.script = LOOP
    send(said("user", tokens(2000)))
    first = send.reply
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "ok"}
    assert send(result, previous_response_id=first.id)[0] == 2000
    whole = [said("user", tokens(2000)), *(item.to_dict() for item in first.output), result]
    assert send(*whole)[1] == 0
    emu.forget_responses()
    assert emu.requests[1].prompt.messages == emu.requests[2].prompt.messages
    with pytest.raises(openai.BadRequestError, match=f"{first.id}' not found"):
        send(result, previous_response_id=first.id)


def edit_question(talk):
    talk.history[0]["content"] = "Edited"


def edit_result(talk):
    talk.history[3]["output"] = "edited"


def delete_question(talk):
    del talk.history[0]


@pytest.mark.parametrize(
    ("model", "change", "options", "reasons"),
    [
        (MODEL, edit_question, {}, ["prefix_mismatch"] * 2),
        (MODEL, edit_result, {}, ["prefix_mismatch"]),
        (MODEL, delete_question, {}, []),
        (MODEL, id, {"tools": []}, ["prefix_mismatch"] * 2),
        (MODEL, id, {"safety_identifier": "someone"}, ["end_user_mismatch"] * 2),
        ("gpt-6.1-sol", edit_question, {}, []),
    ],
)
def test_an_edit_silently_drops_the_reasoning_after_it(emu, model, change, options, reasons):
    emu.script = LOOP
    talk = Responses(emu, model)
    talk.ask("Go")
    talk.answer("ok")
    change(talk)
    talk.ask("More", **options)
    assert [removed.reason for removed in talk.reply.input_transformations] == reasons
    assert emu.requests[-1].dropped_reasoning == len(reasons)


def test_damaged_or_orphaned_reasoning_is_refused(send):
    send(said("user", "a"))
    reasoning, message = (item.to_dict() for item in send.reply.output)
    with pytest.raises(openai.BadRequestError, match="required following item"):
        send(said("user", "a"), reasoning, said("user", "b"))
    with pytest.raises(openai.BadRequestError, match="could not be verified"):
        send(
            said("user", "a"), reasoning | {"encrypted_content": reasoning["encrypted_content"][:16]}, message
        )


def test_diagnostics_name_what_changed(send):
    question = said("user", tokens(2000))
    send(question)
    compare = {"comparison_response_id": send.reply.id}
    send(question, said("user", "more"), cache=compare)
    assert send.reply.prompt_cache_diagnostics.type == "cache_hit"
    send(question, cache=compare, prompt_cache_key="new")
    miss = send.reply.prompt_cache_diagnostics
    assert (miss.reason, miss.cache_missed_tokens) == ("prompt_cache_key_changed", 2000)


@pytest.mark.parametrize(
    ("fault", "last"),
    [
        (Fault.stream_error(), "response.failed"),
        (Fault.error_in_200(), "error"),
        (Fault.cut_stream(clean=True), "response.output_text.delta"),
    ],
)
def test_some_broken_streams_do_not_make_the_sdk_raise(emu, fault, last):
    emu.fail(fault)
    events = list(Responses(emu, MODEL).client.responses.create(model=MODEL, input="Hello", stream=True))
    assert events[-1].type == last


def test_an_azure_deployment_takes_the_fields_of_its_model(emu):
    emu.deployments = {"new": "gpt-5.6-sol", "old": "gpt-5.4", "other": "Mistral-Large-3"}
    fields = {"prompt_cache_key": "k", "prompt_cache_options": {"ttl": "30m"}}
    assert Azure(emu, "new").ask("Hello", **fields)
    with pytest.raises(openai.BadRequestError, match="prompt_cache_options is not supported"):
        Azure(emu, "old").ask("Hello", **fields)
    with pytest.raises(
        openai.BadRequestError, match="Unrecognized request argument supplied: prompt_cache_key"
    ):
        Azure(emu, "other").ask("Hello", **fields)


def test_chat_refuses_tools_while_reasoning_and_the_long_lifetime(emu):
    talk = Chat(emu, "gpt-5.6-sol")
    with pytest.raises(openai.BadRequestError, match="Function tools"):
        talk.ask("Hello")
    with pytest.raises(openai.BadRequestError, match="12h"):
        talk.send(reasoning_effort="none", prompt_cache_options={"ttl": "12h"})
    assert talk.send(reasoning_effort="none")
