"""Reads what a recorded reply means. It shares no code with the providers, so it can disagree with them."""

import json
import re
from dataclasses import dataclass, field

CACHE_FIELDS = ("cache_control", "prompt_cache_key", "prompt_cache_breakpoint", "session_id", "cachedContent")
OVERFLOW = (
    "prompt is too long",
    "input is too long",
    "context_length_exceeded",
    "exceed_context_size_error",
    "maximum context length",
    "exceeds the context window",
    "exceed context limit",
    "exceeds the maximum number of tokens allowed",
)
NO_MONEY = (
    "insufficient_quota",
    "spend_limit",
    "credit_balance",
    "spending cap",
    "credits are depleted",
    "perday",
)
GEMINI_FILTERS = (
    "SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII|LANGUAGE|ESCALATION|MODEL_ARMOR|IMAGE_.*"
)


@dataclass
class Outcome:
    error: str | None = None
    stop: str | None = None
    text: str = ""
    calls: list = field(default_factory=list)
    """Each is (id, name, arguments)."""
    usage: tuple = ()
    """Whole prompt, read, written, written for long, output, reasoning."""
    cost: float | None = None


def arguments(value):
    """Parsed where possible, since equal arguments may be spelled differently."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value or {}
    except ValueError:
        return value


def is_stream(exchange):
    return "event-stream" in exchange["content_type"]


def read(protocol, exchange, sent):
    """`sent` is the body that the provider sent, since only a field that was sent can be refused."""
    if exchange["status"] >= 300:
        return Outcome(error_class(exchange["status"], exchange["body"], sent))
    try:
        events = _events(exchange["body"]) if is_stream(exchange) else [json.loads(exchange["body"])]
    except ValueError:
        return Outcome("UnusableReply")
    for event in events:
        for holder in (event, event.get("response") or {}, *(event.get("choices") or ())):
            if error := holder.get("error") or (holder if holder.get("type") == "error" else None):
                return Outcome(error_class(_status_inside(error), json.dumps(error), sent))
    return READERS[protocol](events)


def error_class(status, body, sent):
    words = body.lower()
    if any(sign in words for sign in NO_MONEY):
        return "PermanentError"
    if status != 429 and any(sign in words for sign in OVERFLOW):
        return "ContextOverflow"
    if '"cachedContent"' in sent and re.search(r"cached? ?content.*(not found|expired)", words):
        return "CacheLost"
    if status in (400, 422) and any(f'"{name}"' in sent and name.lower() in words for name in CACHE_FIELDS):
        return "CacheRefused"
    return "TransientError" if status in (408, 409, 429, 499) or status >= 500 else "PermanentError"


def _status_inside(error):
    error = error if isinstance(error, dict) else {}
    if str(error.get("code")).isdigit():
        return int(error["code"])
    return (
        400
        if re.search("invalid|policy|authentication|permission", f"{error.get('type')}{error.get('code')}")
        else 500
    )


def _events(body):
    blocks = re.split(r"\r?\n\r?\n", body)
    payloads = ("\n".join(re.findall(r"^data:(.*)", block, re.M)).strip() for block in blocks)
    return [{"end": True} if data == "[DONE]" else json.loads(data) for data in payloads if data]


def _number(value, *path):
    for key in path:
        value = (value or {}).get(key)
    return value or 0


def _last_values(usages):
    return {key: value for usage in usages for key, value in (usage or {}).items() if value is not None}


def _outcome(reason, stops, text, calls, usage, cost=None):
    if not reason:
        return Outcome("TransientError")
    stop = next((stop for pattern, stop in stops.items() if re.fullmatch(pattern, reason)), "UnusableReply")
    if stop in ("end", "tool_use"):
        stop = "tool_use" if calls else "end" if stop == "end" else "UnusableReply"
    if stop[0].isupper():
        return Outcome(stop)
    prompt, reads, writes, long, output, reasoning = usage
    reads = min(reads, prompt)
    writes = min(writes, prompt - reads)
    calls = [
        (call_id or "", name or "", arguments(given)) for call_id, name, given in calls if stop == "tool_use"
    ]
    return Outcome(
        None,
        stop,
        text,
        calls,
        (prompt, reads, writes, min(long, writes), output, min(reasoning, output)),
        cost,
    )


def messages(events):
    def of(kind):
        return [event for event in events if event.get("type") == kind]

    if "content" in events[0]:
        message, blocks, usage = events[0], events[0]["content"], events[0].get("usage") or {}
    elif of("message_stop"):
        start = of("message_start")[0]["message"]
        message = _last_values([start, *(event["delta"] for event in of("message_delta"))])
        usage = _last_values([start.get("usage"), *(event.get("usage") for event in of("message_delta"))])
        blocks = list(start["content"])
        for opened in of("content_block_start"):
            deltas = [
                event["delta"] for event in of("content_block_delta") if event["index"] == opened["index"]
            ]
            block = dict(opened["content_block"])
            block["text"] = block.get("text", "") + "".join(delta.get("text", "") for delta in deltas)
            block["input"] = "".join(delta.get("partial_json", "") for delta in deltas) or block.get("input")
            blocks.append(block)
    else:
        return Outcome("TransientError")
    passes = [usage] + [one for one in usage.get("iterations") or () if one["type"] == "compaction"]
    plain, reads, writes, long, output, thinking = (
        sum(_number(one, *path.split(".")) for one in passes)
        for path in (
            "input_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "cache_creation.ephemeral_1h_input_tokens",
            "output_tokens",
            "output_tokens_details.thinking_tokens",
        )
    )
    stops = {
        "end_turn|stop_sequence": "end",
        "tool_use": "tool_use",
        "pause_turn": "pause",
        "refusal": "refusal",
    }
    return _outcome(
        message.get("stop_reason"),
        stops | {"max_tokens": "length", "model_context_window_exceeded": "overflow"},
        "".join(block["text"] for block in blocks if block["type"] == "text"),
        [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"],
        (plain + reads + writes, reads, writes, long, output, thinking),
    )


def _openai_usage(usage, sent, received):
    details = usage.get(f"{sent}_details") or {}
    cost = usage.get("cost") if isinstance(usage.get("cost"), int | float) else None
    if usage.get("is_byok") and cost is not None:
        upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
        cost = None if upstream is None else cost + upstream
    counts = (
        _number(usage, sent),
        _number(details, "cached_tokens") or _number(usage, "prompt_cache_hit_tokens"),
        _number(details, "cache_write_tokens") or _number(details, "created_cache_tokens"),
        _number(details, "cache_write_tokens_details", "ttl_12h_tokens"),
        _number(usage, received),
        _number(usage, f"{received}_details", "reasoning_tokens"),
    )
    return counts, cost


def responses(events):
    ends = [
        e["response"]
        for e in events
        if re.fullmatch(r"response\.(completed|incomplete|cancelled)", e.get("type", ""))
    ]
    response = ends[-1] if ends else events[0] if "output" in events[0] else None
    if response is None:
        return Outcome("TransientError")
    items = response.get("output") or [
        e["item"] for e in events if e.get("type") == "response.output_item.done"
    ]
    spoken = [item for item in items if item["type"] == "message"]
    final = [item for item in spoken if item.get("phase") == "final_answer"] or spoken
    reason = (response.get("incomplete_details") or {}).get("reason") or response.get("status") or "completed"
    refused = any(part["type"] == "refusal" for item in spoken for part in item["content"])
    return _outcome(
        reason,
        {
            "completed?": "refusal" if refused else "end",
            "max_output_tokens|max_messages|reasoning_deadline_exceeded": "length",
            "content_filter": "refusal",
            "failed": "TransientError",
        },
        "".join(part.get("text") or part.get("refusal") or "" for item in final for part in item["content"]),
        [
            (item["call_id"], item["name"], item["arguments"])
            for item in items
            if item["type"] == "function_call"
        ],
        *_openai_usage(response.get("usage") or {}, "input_tokens", "output_tokens"),
    )


def chat(events):
    choices = [choice for event in events for choice in event.get("choices") or () if not choice.get("index")]
    deltas = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    whole = any("message" in choice for choice in choices)
    text, calls = "", {}
    for delta in deltas:
        content = delta.get("content") or ""
        text += (
            content
            if isinstance(content, str)
            else "".join(p["text"] for p in content if p["type"] == "text")
        )
        text += delta.get("refusal") or ""
        legacy = [{"function": delta["function_call"], "index": 0}] if delta.get("function_call") else []
        for position, piece in enumerate(delta.get("tool_calls") or legacy):
            function = piece.get("function") or {}
            group = calls.setdefault(position if whole else piece.get("index"), [])
            if not group or (function.get("name") and piece.get("id") not in (None, "", group[-1][0])):
                group.append([piece.get("id"), None, ""])
            given = function.get("arguments") or ""
            group[-1][1] = group[-1][1] or function.get("name")
            group[-1][2] += given if isinstance(given, str) else json.dumps(given)
    reason = next(
        (choice["finish_reason"] for choice in reversed(choices) if choice.get("finish_reason")), None
    )
    usage = _last_values(event.get("usage") for event in events)
    if not (whole or usage or events[-1].get("end")):
        reason = None
    stops = {"stop|eos|eos_token|stop_sequence|end_turn": "end", "tool_calls|function_call": "tool_use"}
    stops |= {"length": "length", "model_length": "overflow", "content_filter": "refusal"}
    return _outcome(
        reason,
        {"error|abort|insufficient_system_resource": "TransientError"}
        | ({".*": "refusal"} if any(delta.get("refusal") for delta in deltas) else stops),
        text,
        [call for group in calls.values() for call in group],
        *_openai_usage(usage, "prompt_tokens", "completion_tokens"),
    )


def gemini(events):
    candidates = [one for event in events for one in event.get("candidates") or () if not one.get("index")]
    parts = [part for one in candidates for part in (one.get("content") or {}).get("parts") or ()]
    reason = next((one["finishReason"] for one in reversed(candidates) if one.get("finishReason")), None)
    if any((event.get("promptFeedback") or {}).get("blockReason") for event in events):
        reason = "SAFETY"
    usage = _last_values(event.get("usageMetadata") for event in events)
    prompt, tool_prompt, reads, output, thoughts = (
        _number(usage, f"{name}TokenCount")
        for name in ("prompt", "toolUsePrompt", "cachedContent", "candidates", "thoughts")
    )
    calls = [part["functionCall"] for part in parts if "functionCall" in part]
    return _outcome(
        reason,
        {
            "STOP": "end",
            "MAX_TOKENS|CONTINUATION": "length",
            GEMINI_FILTERS: "refusal",
            "MISSING_THOUGHT_SIGNATURE|PUP_LIMITED_DISABLED": "PermanentError",
        },
        "".join(part.get("text", "") for part in parts if not part.get("thought")),
        [(call.get("id"), call["name"], call.get("args")) for call in calls],
        (prompt + tool_prompt, reads, 0, 0, output + thoughts, thoughts),
    )


READERS = {"messages": messages, "responses": responses, "chat": chat, "gemini": gemini}
