import random

import anthropic
import pytest

from tests.emulator.talks import Bedrock, Messages, VertexClaude, marked, text, tokens
from warmloop.testing import Call, Fault, Say

MODEL = "claude-sonnet-5-6"
EPHEMERAL = {"type": "ephemeral"}


@pytest.fixture
def send(emu):
    """Sends one user message of these parts, and gives (read, written, written for an hour)."""
    client = Messages(emu, MODEL).client

    def send(*parts, **options):
        request = {"model": MODEL, "max_tokens": 100, "messages": [{"role": "user", "content": list(parts)}]}
        send.reply = client.messages.create(**request | options)
        usage = send.reply.usage
        long = usage.cache_creation.ephemeral_1h_input_tokens
        return usage.cache_read_input_tokens, usage.cache_creation_input_tokens, long

    return send


def test_only_marked_positions_are_stored(send):
    head = tokens(600)
    assert send(text(head)) == (0, 0, 0)
    assert send(text(head), marked("one?")) == (0, 601, 0)
    assert send(text(head), marked("two?")) == (0, 601, 0)
    assert send(text(head), text("two?"), cache_control=EPHEMERAL) == (601, 0, 0)


@pytest.mark.parametrize(
    ("model", "minimum"),
    [(MODEL, 512), ("claude-sonnet-5", 1024), ("claude-opus-4-7", 2048), ("claude-haiku-4-5-20251001", 4096)],
)
def test_a_prefix_under_the_minimum_is_silently_not_cached(send, model, minimum):
    assert send(marked(tokens(minimum - 1)), model=model) == (0, 0, 0)
    assert send(marked(tokens(minimum)), model=model) == (0, minimum, 0)


@pytest.mark.parametrize(("added", "read"), [(19, 600), (20, 0)])
def test_a_marker_looks_back_twenty_positions(send, added, read):
    send(marked(tokens(600)))
    assert send(text(tokens(600)), *[text("more")] * (added - 1), marked("last"))[0] == read


@pytest.mark.parametrize(("kind", "hits"), [(Messages, True), (Bedrock, False)])
def test_a_run_of_calls_is_one_position_except_on_bedrock(emu, kind, hits):
    emu.script = [Say(calls=[Call("look")] * 18), "Done."]
    talk = kind(emu, MODEL)
    talk.ask("Go")
    talk.answer("ok")
    assert bool(talk.read) == hits


def test_each_part_is_billed_at_its_lifetime_and_there_is_no_upgrade(emu, send):
    a, b = tokens(600, "a"), tokens(400, "b")
    assert send(marked(a, "1h"), marked(b)) == (0, 1000, 600)
    assert send(marked(a, "1h"), marked(b, "1h")) == (1000, 0, 0)
    assert send(marked(a, "1h"), text(b), marked("more", "1h")) == (600, 401, 401)
    emu.advance(301)
    assert send(marked(a, "1h"), marked(b)) == (600, 400, 0)


def test_an_entry_lives_from_the_last_request_that_touched_it(emu, send):
    rng = random.Random(1)
    for ttl, seconds in {"5m": 300, "1h": 3600}.items():
        send(marked(tokens(600) + ttl, ttl))
        for _ in range(12):
            gap = rng.choice([seconds - 1, seconds, rng.uniform(0, 2 * seconds)])
            emu.advance(gap)
            assert bool(send(marked(tokens(600) + ttl, ttl))[0]) == (gap < seconds)


def test_generation_time_uses_up_the_lifetime(emu, send):
    emu.script = lambda prompt: emu.advance(200) or "A slow answer."
    send(marked(tokens(600)))
    emu.advance(100)
    assert send(marked(tokens(600)))[0] == 0


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([marked("a")] * 5, {}, "A maximum of 4 blocks with cache_control may be provided. Found 5."),
        ([*[marked("a")] * 4, text("b")], {"cache_control": EPHEMERAL}, "Found 5"),
        ([marked("a"), marked("b", "1h")], {}, "messages.0.content.1.cache_control.ttl: a ttl='1h'"),
        ([marked("a", "1h")], {"cache_control": EPHEMERAL}, "differs"),
        ([text("a")], {"system": [marked("")]}, "system.0: cache_control cannot be set for empty text"),
        ([text("")], {}, "must be non-empty"),
        ([text("a")], {"max_tokens": 0, "stream": True}, "stream"),
        ([text("a")], {"max_tokens": 0, "output_config": {"format": {"schema": {}}}}, "format"),
        ([text("a")], {"tool_choice": {"type": "any"}}, "tool_choice"),
        ([text("a")], {"thinking": {"type": "disabled"}}, "thinking.type.disabled"),
        ([text("a")], {"extra_body": {"temperature": 1}}, "temperature: Extra inputs"),
    ],
)
def test_bad_requests_get_the_vendors_message(send, parts, options, message):
    with pytest.raises(anthropic.BadRequestError, match=message):
        send(*parts, **options)


def test_a_ping_renews_the_entry_without_output_or_script(emu, send):
    emu.script = lambda prompt: 1 / 0
    assert send(marked(tokens(600)), max_tokens=0) == (0, 600, 0)
    assert (send.reply.content, send.reply.stop_reason, send.reply.usage.output_tokens) == (
        [],
        "max_tokens",
        0,
    )
    assert emu.requests[0].ping


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ({"tool_choice": {"type": "auto"}, "output_config": {"effort": "high"}}, 1000),
        ({"tool_choice": {"type": "none"}}, 600),
        ({"output_config": {"effort": "low"}}, 600),
        ({"model": "claude-opus-5-6"}, 0),
        ({"tools": [{"name": "new", "input_schema": {}}]}, 0),
    ],
)
def test_a_changed_setting_loses_its_tier(send, change, read):
    system = [marked(tokens(600))]
    send(marked(tokens(400)), system=system)
    assert send(marked(tokens(400)), system=system, **change)[0] == read


def three_turns(emu, model=MODEL):
    emu.script = [Say(calls=[Call("look", {"z": 1, "a": 2})]), "Done."]
    talk = Messages(emu, model)
    talk.ask("Go")
    talk.answer("ok")
    talk.ask("Again")
    return talk


def test_thinking_is_bound_to_the_prefix_on_new_models_only(emu):
    with pytest.raises(anthropic.BadRequestError, match=r"messages.1.content.0: .* bound to a different"):
        three_turns(emu).ask("More", system="Edited")
    assert three_turns(emu, "claude-sonnet-5").ask("More", system="Edited") == "Done."
    binding = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    three_turns(emu).ask("More", system="Edited", thinking=binding)
    assert emu.requests[-1].dropped_reasoning == 3


def test_key_order_loses_the_cache_but_not_the_signature(emu):
    talk = three_turns(emu)
    talk.history[1]["content"][1]["input"] = {"a": 2, "z": 1}
    talk.ask("More")
    assert talk.read == emu.requests[0].input_tokens


def test_thinking_may_be_left_out_at_an_end_but_not_in_the_middle(emu):
    talk = three_turns(emu)
    del talk.history[1]["content"][0]
    assert talk.ask("More") == "Done."
    talk = three_turns(emu)
    del talk.history[3]["content"][0]
    with pytest.raises(anthropic.BadRequestError, match="bound to a different"):
        talk.ask("More")


def test_diagnostics_name_what_changed(send):
    def reason(*parts, after, **options):
        send(*parts, diagnostics={"previous_message_id": after}, **options)
        return send.reply.diagnostics and send.reply.diagnostics.cache_miss_reason.type

    assert reason(text("a"), after=None) is None
    first = send.reply.id
    assert reason(text("a"), text("b"), after=first) is None
    assert reason(text("b"), after=first) == "messages_changed"
    assert reason(text("a"), after=first, system="new") == "system_changed"
    assert reason(text("a"), after="msg_unknown") == "previous_message_not_found"


@pytest.mark.parametrize("kind", [Bedrock, VertexClaude])
def test_other_platforms_lack_diagnostics(emu, kind):
    with pytest.raises(anthropic.BadRequestError, match="diagnostics: Extra inputs are not permitted"):
        kind(emu, MODEL).ask("Hello", extra_body={"diagnostics": {"previous_message_id": None}})


@pytest.mark.parametrize("kind", [Messages, Bedrock])
def test_an_error_can_follow_the_first_text_of_a_stream(emu, kind):
    emu.fail(Fault.stream_error())
    with pytest.raises(anthropic.APIStatusError) as raised:
        kind(emu, MODEL, stream=True).ask("Hello")
    assert raised.value.status_code == 200


def test_rate_limits_and_spend_caps_can_be_told_apart(emu, send):
    emu.fail(Fault.rate_limit(retry_after=7))
    emu.fail(Fault.quota())
    for delay, code in [("7", None), (None, "enforced_spend_limit_reached")]:
        with pytest.raises(anthropic.RateLimitError) as raised:
            send(text("a"))
        assert (raised.value.response.headers.get("retry-after"), raised.value.error_code) == (delay, code)
