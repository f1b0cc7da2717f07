import openai
import pytest

from tests.emulator.talks import Compatible, OpenRouter, marked, tokens
from warmloop.testing import Call, Fault, Say

CLAUDE = "anthropic/claude-sonnet-5.5"
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def test_claude_is_not_cached_without_a_marker(emu):
    for _ in range(3):
        OpenRouter(emu, CLAUDE).ask("Hello", extra_body={"session_id": "one"})
    assert [(call.read, call.written) for call in emu.requests] == [(0, 0)] * 3


@pytest.mark.parametrize(
    ("body", "pause", "same"),
    [
        ({"session_id": "one"}, 599, True),
        ({"session_id": "one"}, 600, False),
        ({}, 0, False),
        ({"provider": {"order": ["Anthropic"]}}, 600, True),
    ],
)
def test_a_session_keeps_its_upstream_for_ten_idle_minutes(emu, body, pause, same):
    talk = OpenRouter(emu, CLAUDE)
    talk.ask("Hello", extra_body=HOUR | body)
    first = talk.reply.provider
    emu.advance(pause)
    talk.ask("More", extra_body=HOUR | body)
    assert (talk.reply.provider == first, bool(talk.read)) == (same, same)


def test_a_read_costs_less_than_the_write(emu):
    talk = OpenRouter(emu, CLAUDE)
    talk.ask("Hello")
    talk.ask("More")
    assert talk.reply.usage.cost == emu.requests[1].cost < emu.requests[0].cost / 5


def test_an_upstream_error_is_nested(emu):
    with pytest.raises(openai.BadRequestError) as raised:
        OpenRouter(emu, CLAUDE).ask([marked("a")] * 5)
    assert raised.value.body["message"] == "Provider returned error"
    assert "Found 5" in raised.value.body["metadata"]["raw"]


def test_a_200_can_be_an_error(emu):
    emu.fail(Fault.error_in_200())
    reply = OpenRouter(emu, CLAUDE).client.chat.completions.create(model=CLAUDE, messages=[])
    assert (reply.choices, reply.error["code"]) == (None, 502)


def test_a_marker_on_gemini_counts_the_first_call_twice_and_is_never_renewed(emu):
    for _ in range(3):
        OpenRouter(emu, "google/gemini-3.8-flash", system=[marked(tokens(5000))]).ask("Hello")
        emu.advance(200)
    assert [call.written == call.read > 5000 for call in emu.requests] == [True, False, True]


@pytest.mark.parametrize(
    ("kind", "model", "field", "message"),
    [
        (OpenRouter, "google/gemini-3.8-flash", "reasoning_details", "missing a thought_signature"),
        (Compatible, "deepseek-flash", "reasoning_content", "must be passed back"),
    ],
)
def test_reasoning_must_come_back(emu, kind, model, field, message):
    emu.script = [Say(calls=[Call("look")]), "Done."]
    talk = kind(emu, model)
    talk.ask("Go")
    kept = talk.history[-1].pop(field)
    with pytest.raises(openai.BadRequestError) as raised:
        talk.answer("ok")
    assert message in raised.value.response.text
    talk.history[1][field] = kept
    assert talk.send() == "Done."


def test_a_compatible_server_shares_whole_blocks_among_equal_salts(emu):
    for salt, question in [("a", "one?"), ("b", "one?"), ("a", "two?")]:
        request = {"model": "qwen", "messages": [{"role": "user", "content": tokens(100) + question}]}
        Compatible(emu, "qwen").client.chat.completions.create(**request, extra_body={"cache_salt": salt})
    assert [call.read for call in emu.requests] == [0, 0, 96]


def test_a_compatible_server_may_keep_its_counts_to_itself(emu):
    emu.report_cache_counts = False
    talk = Compatible(emu, "qwen")
    talk.ask("Hello")
    talk.ask("More")
    assert talk.read is None
    assert emu.requests[1].read
