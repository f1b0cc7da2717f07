"""Every way that a vendor is known to end a reply or to refuse a request."""

import json
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from tests.providers.canned import Answer, sse
from tests.providers.talk import Talk, every_provider
from warmloop.providers.errors import (
    CacheLost,
    ContextOverflow,
    PermanentError,
    ProviderError,
    TransientError,
    UnusableReply,
)

TEXT = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
START = {"type": "message_start", "message": {"id": "m", "content": []}}
END = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}
STOP = {"type": "message_stop"}


def claude(reason, **more):
    usage = {"input_tokens": 7}
    return {
        "type": "message",
        "content": [{"type": "text", "text": "Hi"}],
        "stop_reason": reason,
        "usage": usage,
        **more,
    }


def response(status, reason=None, output=(TEXT,), **more):
    details = reason and {"reason": reason}
    return {
        "status": status,
        "incomplete_details": details,
        "output": output,
        "usage": {"input_tokens": 7},
        **more,
    }


def chat(reason, **message):
    return {
        "choices": [{"finish_reason": reason, "message": {"content": "Hi", **message}}],
        "usage": {"prompt_tokens": 7},
    }


def gemini(reason):
    return {"candidates": [{"content": {}, "finishReason": reason}], "usageMetadata": {"promptTokenCount": 7}}


def delta(reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": reason}]}


def error(message="", **fields):
    return {"error": {"message": message, **fields}}


def cases(name, make, outcomes):
    return [
        (name, make(reason), outcome) for reasons, outcome in outcomes.items() for reason in reasons.split()
    ]


ENDINGS = [
    *cases(
        "anthropic", claude, {"end_turn stop_sequence": "end", "pause_turn": "pause", "max_tokens": "length"}
    ),
    *cases("anthropic", claude, {"refusal": "refusal", "model_context_window_exceeded": "overflow"}),
    *cases("anthropic", claude, {"schema_enforcement_failed tool_use unheard_of": UnusableReply}),
    *cases(
        "openai", response, {"completed": "end", "cancelled queued in_progress incomplete": UnusableReply}
    ),
    *cases(
        "openai",
        lambda reason: response("incomplete", reason),
        {
            "max_output_tokens max_messages reasoning_deadline_exceeded": "length",
            "content_filter": "refusal",
            "steered": UnusableReply,
        },
    ),
    *cases(
        "openai",
        lambda code: response("failed", error={"code": code, "message": "Failed."}),
        {
            "server_error rate_limit_exceeded": TransientError,
            "invalid_prompt bio_policy misalignment_policy_violation": PermanentError,
            "context_length_exceeded": ContextOverflow,
        },
    ),
    (
        "openai",
        response("completed", output=[TEXT | {"content": [{"type": "refusal", "refusal": "No."}]}]),
        "refusal",
    ),
    *cases("openrouter", chat, {"stop": "end", "length": "length", "content_filter": "refusal"}),
    *cases(
        "openrouter",
        chat,
        {"error insufficient_system_resource": TransientError, "tool_calls": UnusableReply},
    ),
    ("openrouter", chat("stop", refusal="No."), "refusal"),
    ("openrouter", chat("stop", tool_calls=[{"function": {"name": "find"}}]), "tool_use"),
    ("openrouter", chat("function_call", function_call={"name": "find", "arguments": "{}"}), "tool_use"),
    ("openrouter", chat(None), TransientError),
    ("openrouter", chat(None) | {"choices": None}, TransientError),
    *cases(
        "gemini",
        gemini,
        {
            "STOP": "end",
            "MAX_TOKENS CONTINUATION": "length",
            "SAFETY RECITATION BLOCKLIST PROHIBITED_CONTENT SPII LANGUAGE ESCALATION": "refusal",
            "MODEL_ARMOR IMAGE_OTHER": "refusal",
            "MALFORMED_FUNCTION_CALL MALFORMED_RESPONSE UNEXPECTED_TOOL_CALL": UnusableReply,
            "TOO_MANY_TOOL_CALLS OTHER": UnusableReply,
            "MISSING_THOUGHT_SIGNATURE PUP_LIMITED_DISABLED": PermanentError,
        },
    ),
    ("gemini", gemini(None) | {"candidates": None, "promptFeedback": {"blockReason": "OTHER"}}, "refusal"),
]
LIMIT = {"type": "rate_limit_error"}
NO_MONEY = [
    "insufficient_quota",
    "credit_balance_exhausted",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
]
ERRORS = [
    ("anthropic", 400, error("prompt is too long: 1000001 tokens"), ContextOverflow),
    ("anthropic", 400, error("Your credit balance is too low"), PermanentError),
    ("anthropic", 400, error("You have reached your specified API usage limits."), PermanentError),
    ("anthropic", 400, error("Invalid `signature` in `thinking` block."), PermanentError),
    (
        "anthropic",
        429,
        error("Slow.", details={"error_code": "ramp_limit_exceeded"}, **LIMIT),
        TransientError,
    ),
    (
        "anthropic",
        429,
        error("Spent.", details={"error_code": "enforced_spend_limit_reached"}, **LIMIT),
        PermanentError,
    ),
    (
        "anthropic",
        429,
        error("Spent.", details={"error_code": "contract_spend_limit_reached"}, **LIMIT),
        PermanentError,
    ),
    *(("anthropic", status, error("No."), PermanentError) for status in (401, 402, 403, 404, 413)),
    *(("anthropic", status, error("Later."), TransientError) for status in (408, 409, 500, 504, 529)),
    ("anthropic", 200, error("Bad.", type="invalid_request_error"), PermanentError),
    ("anthropic", 200, error("Busy.", type="overloaded_error"), TransientError),
    *(("openai", 429, error("Spent.", code=code), PermanentError) for code in NO_MONEY),
    ("openai", 429, error("Over the maximum context length per minute.", code="slow_down"), TransientError),
    ("openai", 400, error("Undecryptable.", code="invalid_encrypted_content"), PermanentError),
    ("openai", 404, error("Items are not persisted", param="input"), PermanentError),
    ("openai", 400, error("Not found.", code="previous_response_not_found"), PermanentError),
    ("azure", 400, error("Filtered.", code="content_filter"), PermanentError),
    *(("openrouter", 200, error("No.", code=code), PermanentError) for code in (402, 403)),
    *(("openrouter", 200, error("Later.", code=code), TransientError) for code in (408, 429, 502, 503)),
    (
        "openai-compatible",
        400,
        error("Too big.", code=400, type="exceed_context_size_error"),
        ContextOverflow,
    ),
    (
        "gemini",
        400,
        error("The input token count (9) exceeds the maximum number of tokens allowed (8)"),
        ContextOverflow,
    ),
    ("gemini", 400, error("Not in this region.", status="FAILED_PRECONDITION"), PermanentError),
    ("gemini", 400, error("Corrupted thought signature"), PermanentError),
    ("gemini", 400, error("Cache content 17 is expired."), CacheLost),
    ("gemini", 403, error("The caller does not have permission"), PermanentError),
    ("gemini", 429, error("Your project has exceeded its monthly spending cap."), PermanentError),
    *(
        ("gemini", code, error("Your prepayment credits are depleted."), PermanentError)
        for code in (402, 429)
    ),
    ("gemini", 200, error("The model is overloaded.", code=503), TransientError),
]


async def outcome(conversation, **changes):
    try:
        return await conversation.send(**changes)
    except ProviderError as raised:
        return raised


async def test_each_ending_is_a_stop_or_an_error_that_keeps_the_usage(canned):
    talks = {name: Talk(canned.provider(name), streamed=False) for name in {case[0] for case in ENDINGS}}
    for name, body, wanted in ENDINGS:
        canned.play(body)
        got = await outcome(talks[name])
        assert (getattr(got, "stop", type(got)), got.usage.input_tokens) == (wanted, 7), body


async def test_each_error_has_its_class_and_the_vendors_words(canned):
    talks = {name: Talk(canned.provider(name), streamed=False) for name in {case[0] for case in ERRORS}}
    for name, status, body, wanted in ERRORS:
        canned.play(Answer(body, status))
        got = await outcome(talks[name], stored_cache="cachedContents/17")
        assert (type(got), len(canned.sent)) == (wanted, 1), body
        assert body["error"]["message"] in str(got)


@pytest.mark.parametrize(
    ("body", "field", "unsupported"),
    [
        (
            error("This model is compatible only with 24h", param="prompt_cache_retention"),
            "prompt_cache_retention",
            False,
        ),
        (error("Over the maximum length 64", param="prompt_cache_key"), "prompt_cache_key", False),
        (error("Unrecognized request argument supplied: prompt_cache_key"), "prompt_cache_key", True),
        ({"detail": "Unsupported parameter: prompt_cache_retention"}, "prompt_cache_retention", True),
    ],
)
async def test_a_refused_field_is_found_in_the_param_or_the_body(canned, body, field, unsupported):
    canned.play(Answer(body, 400), response("completed"))
    conversation = Talk(canned.provider("openai"), model="gpt-5.4", ttl=3_600)
    await conversation.send()
    assert [(refusal.field, refusal.unsupported) for refusal in conversation.refusals] == [
        (field, unsupported)
    ]
    assert canned.sent[0].json.keys() - canned.sent[1].json.keys() == {field}


async def test_the_vendors_delay_is_read_in_each_form(canned):
    conversation = Talk(canned.provider("openrouter"))
    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1))
    forms = [("retry-after-ms", "1500", 1.5), ("retry-after", "-4", 0), ("retry-after", "inf", None)]
    for header, value, delay in [*forms, ("retry-after", in_an_hour, pytest.approx(3_600, abs=300))]:
        canned.play(Answer(error("Later."), 429, headers={header: value}))
        assert (await outcome(conversation)).retry_after == delay
    canned.play(Answer(error("Credits are in flight."), 402, headers={"retry-after": "3"}))
    assert (await outcome(conversation)).retry_after == 3


@every_provider
async def test_a_body_that_is_not_the_protocol_is_never_an_answer(canned, name):
    conversation = Talk(canned.provider(name))
    for body in (
        "<html>Sign in</html>",
        "",
        "[]",
        "null",
        "{}",
        '{"choices":7,"candidates":7,"content":7,"output":7}',
    ):
        for answer in (Answer(body), sse(body), Answer(body * 9_000, 502, "text/html")):
            canned.play(answer)
            got = await outcome(conversation)
            assert isinstance(got, TransientError), answer
            assert len(str(got)) <= 2_000


@pytest.mark.parametrize("in_start", [True, False], ids=["in both events", "in the last only"])
async def test_streamed_counts_are_totals_and_never_added(canned, in_start):
    counts = {"input_tokens": 3, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 100}
    start = {"type": "message_start", "message": {"content": [], "usage": counts if in_start else {}}}
    end = {
        "type": "message_delta",
        "delta": {"stop_reason": "end_turn"},
        "usage": counts | {"output_tokens": 5},
    }
    canned.play(sse(start, end, end | {"usage": dict.fromkeys(counts)}, STOP))
    usage = (await Talk(canned.provider("anthropic")).send()).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.uncached_input_tokens) == (1_003, 900, 3)


async def test_a_token_counted_as_read_and_written_is_counted_once(canned):
    details = {"cached_tokens": 2_161, "cache_write_tokens": 2_161}
    fee = {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}
    canned.play(chat("stop") | {"usage": {"prompt_tokens": 2_168, "prompt_tokens_details": details, **fee}})
    usage = (await Talk(canned.provider("openrouter")).send()).usage
    assert (usage.cache_read_input_tokens, usage.uncached_input_tokens, usage.cost_usd) == (2_161, 0, 5.25)


async def test_unknown_blocks_and_a_split_surrogate_pair_survive_a_stream(canned):
    blocks = [
        {"type": "novel", "z": 1, "a": ""},
        {"type": "text", "text": ""},
        {"type": "tool_use", "id": "t", "name": "find"},
    ]
    deltas = [
        (0, "novel", "a", "x"),
        (1, "text", "text", "\ud83d"),
        (1, "text", "text", "\ude9a\ud83d"),
        (2, "input_json", "partial_json", '{"z'),
    ]
    events = [
        {"type": "content_block_start", "index": i, "content_block": block} for i, block in enumerate(blocks)
    ]
    events += [
        {"type": "content_block_delta", "index": i, "delta": {"type": f"{kind}_delta", key: piece}}
        for i, kind, key, piece in deltas
    ]
    canned.play(sse(START, *events, END, STOP))
    conversation = Talk(canned.provider("anthropic"))
    message = (await conversation.step()).message
    assert (message.text, message.tool_calls[0].arguments) == ("\U0001f69a\ufffd", '{"z')
    await conversation.send()
    assert b'[{"type":"novel","z":1,"a":"x"},' in canned.sent[1].body
    assert canned.sent[1].json["messages"][1]["content"][2]["input"] == {}


async def test_streamed_calls_without_an_index_stay_apart_and_keep_their_signature(canned):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    first = {"id": "a", "function": {"name": "find", "arguments": '{"z":'}, **signed}
    pieces = [
        first,
        {"function": {"arguments": '"1"}'}},
        {"id": "b", "function": {"name": "find", "arguments": {"z": "2"}}},
    ]
    canned.play(sse(*(delta(tool_calls=[piece]) for piece in pieces), delta("stop"), "[DONE]"))
    conversation = Talk(canned.provider("openai-compatible"))
    calls = (await conversation.step()).message.tool_calls
    assert [(call.id, json.loads(call.arguments)) for call in calls] == [("a", {"z": "1"}), ("b", {"z": "2"})]
    await conversation.send()
    assert [call.get("extra_content") for call in canned.sent[1].json["messages"][2]["tool_calls"]] == [
        signed["extra_content"],
        None,
    ]


async def test_a_chat_stream_cut_before_its_usage_is_not_an_answer(canned):
    canned.play(sse(delta(content="Hi"), delta("stop")))
    assert type(await outcome(Talk(canned.provider("openai-compatible")))) is TransientError


async def test_completed_at_the_limit_is_cut_on_a_server_that_never_says_so(canned):
    canned.play(response("completed") | {"usage": {"output_tokens": 32}})
    provider = canned.provider("openai")
    assert (await Talk(provider, model="local", max_output_tokens=32).send()).stop == "length"
    assert (await Talk(provider, max_output_tokens=32).send()).stop == "end"


async def test_commentary_is_replayed_but_is_no_part_of_the_answer(canned):
    answer = TEXT | {"phase": "final_answer", "content": [{"type": "output_text", "text": "{}"}]}
    canned.play(response("completed", output=[TEXT | {"phase": "commentary"}, answer]))
    message = (await Talk(canned.provider("openai")).send()).message
    assert (message.text, len(json.loads(message.native))) == ("{}", 2)
