"""Anthropic's Messages protocol."""

import re
from functools import lru_cache

from anthropic import transform_schema

from warmloop.providers import markers, schemas
from warmloop.providers.base import Reply, Request, Stop
from warmloop.providers.failures import Failure
from warmloop.providers.models import Model
from warmloop.providers.reading import Call, Reader, count, cut_short, dig, tool_call
from warmloop.providers.remote import Fields
from warmloop.providers.transcript import EMPTY, Transcript, last_reply, replayed, said
from warmloop.providers.wire import Json, as_object, latest, loads, splice, with_extra
from warmloop.records.base import digest
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Media, Message
from warmloop.records.model import Settings
from warmloop.records.usage import Usage

_BUDGETS = {"minimal": 1_024, "low": 2_048, "medium": 6_000, "high": 12_000}
_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tool_use",
    "pause_turn": "pause",
    "max_tokens": "length",
    "refusal": "refusal",
    "model_context_window_exceeded": "overflow",
}


def build(
    request: Request, hint: PromptCacheHint | None, model: Model, *, stream: bool, diagnose: bool
) -> Call:
    settings = request.settings
    fields = Fields(hint, model.tiers)
    system = schemas.system_prompt(request, enforced=_output_format(settings.output_schema) is not None)
    marks = markers.place(request, hint, fields, system)
    head = _options(settings, model)
    if request.tools:
        head["tools"] = [schemas.declaration(tool, "input_schema") for tool in request.tools]
        if marks.tools:
            head["tools"][-1] |= marks.member
        if request.forbid_tools:
            head["tool_choice"] = {"type": "none"}
    if system:
        head["system"] = [{"type": "text", "text": system, **marks.member}] if marks.system else system
    if diagnose and fields.take("diagnostics"):
        last = last_reply(request.messages)
        head["diagnostics"] = {
            "previous_message_id": None if last is None else request.messages[last].response_id
        }
    head = with_extra(head, settings.extra_body)
    if request.ping:
        head["max_tokens"] = ping_output(settings, model)
    if stream:
        head["stream"] = True

    def mark(item: Json) -> None:
        (item["content"][-1] if "role" in item else item).update(marks.member)

    items = _TRANSCRIPT.items(request.messages, request.tail, marks.messages, mark)
    return fields.call("/v1/messages", splice(head, "messages", items), stream, unasked=False)


def ping_output(settings: Settings, model: Model) -> int:
    """`max_tokens: 0` is refused with a schema or a forced tool. The limit must exceed a thinking budget."""
    options = with_extra(_options(settings, model), settings.extra_body)
    if dig(options, "thinking", "type") == "enabled":
        return count(dig(options, "thinking", "budget_tokens")) + 1
    forced = dig(options, "tool_choice", "type") in ("any", "tool")
    return 1 if forced or dig(options, "output_config", "format") else 0


def _options(settings: Settings, model: Model) -> Json:
    limit = settings.max_output_tokens or model.default_output
    options: Json = {"model": settings.model, "max_tokens": limit}
    output: Json = {}
    effort = settings.reasoning_effort
    if effort == "none":
        options["thinking"] = {"type": "disabled"}
    elif effort and model.thinking_budget:
        budget = min(_BUDGETS.get(effort, limit), limit * 3 // 4)
        options["thinking"] = {"type": "enabled", "budget_tokens": max(budget, _BUDGETS["minimal"])}
    elif effort:
        options["thinking"] = {"type": "adaptive"}
        output["effort"] = effort
    if form := _output_format(settings.output_schema):
        output["format"] = form
    return options | {"output_config": output} if output else options


@lru_cache(maxsize=256)
def _output_format(text: str) -> Json | None:
    schema = loads(text or "{}")
    if not schemas.is_closed(schema) or schemas.is_recursive(schema):
        return None
    return {"type": "json_schema", "schema": transform_schema(schema)}


def _encode(message: Message) -> list[Json]:
    if message.role == "assistant":
        return [{"role": "assistant", "content": _assistant(message)}]
    blocks = [_block(part) for part in said(message) or [EMPTY]]
    if message.role == "user":
        return [{"role": "user", "content": blocks}]
    content = blocks[0].get("text", blocks) if len(blocks) == 1 else blocks
    result = {"type": "tool_result", "tool_use_id": _id(message.call_id), "content": content}
    return [result | {"is_error": True} if message.is_error else result]


def _assistant(message: Message) -> list[Json]:
    if message.native:
        blocks = replayed(message, _is_call, lambda block, call: block | {"id": _id(call.id)})
    else:
        blocks = [_block(message.text)] + [
            {
                "type": "tool_use",
                "id": _id(call.id),
                "name": call.name,
                "input": as_object(call.arguments) or {},
            }
            for call in message.tool_calls
        ]
    blocks = [block for block in blocks if block.get("type") != "text" or block["text"].strip()]
    # A message may not be empty or end in thinking, which could not carry a marker either.
    if not blocks or blocks[-1].get("type") in ("thinking", "redacted_thinking"):
        blocks.append(_block(EMPTY))
    return blocks


def _block(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": part.data}
    return {"type": "document" if part.media_type == "application/pdf" else "image", "source": source}


def _is_call(block: Json) -> bool:
    return block.get("type") == "tool_use"


def _id(call_id: str) -> str:
    """Another vendor's id may hold characters that Anthropic refuses."""
    return call_id if re.fullmatch(r"[\w-]+", call_id, re.ASCII) else f"toolu_{digest(call_id)}"


_TRANSCRIPT = Transcript(_encode, results=b'{"role":"user","content":[%b]}', resumes=True)


class MessagesReader(Reader):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._done = False

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "content_block_delta":
                return self._delta(event["index"], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                return _text([event["content_block"]])
            case "message_start":
                return self._begin(event["message"])
            case "message_delta":
                latest(self._message, event["delta"])
                latest(self.counts, event.get("usage"))
            case "message_stop":
                self._done = True
            case "error":
                raise Failure(200, event)
            case "message" | None:
                if event.get("error"):
                    raise Failure(200, event)
                self._done = True
                return self._begin(event)
        return ""

    def _begin(self, message: Json) -> str:
        self._message = message
        self._blocks = dict(enumerate(message["content"] or ()))
        latest(self.counts, message.get("usage"))
        self.began = True
        return _text(message["content"] or [])

    def _delta(self, index: int, delta: Json) -> str:
        if delta["type"] == "citations_delta":
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        # Every other delta, also of a kind not known yet, extends the member of the same name.
        for key, piece in delta.items():
            if key != "type" and isinstance(piece, str):
                self._pieces.setdefault((index, key), []).append(piece)
        return delta["text"] if delta["type"] == "text_delta" else ""

    def usage(self) -> Usage:
        # The totals leave out a server-side compaction pass.
        extra = self.counts.get("iterations")
        passes = (
            [self.counts, *(p for p in extra if dig(p, "type") == "compaction")]
            if isinstance(extra, list)
            else [self.counts]
        )

        def total(*path: str) -> int:
            return sum(count(dig(one, *path)) for one in passes)

        read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
        long = (
            total("cache_creation", "ephemeral_1h_input_tokens") if "cache_creation" in self.counts else None
        )
        reasoning = total("output_tokens_details", "thinking_tokens")
        return self._usage(
            total("input_tokens") + read + written, read, written, long, total("output_tokens"), reasoning
        )

    def reply(self) -> Reply:
        reason = self._message.get("stop_reason")
        if not (self._done and reason):
            raise cut_short()
        arguments = {}
        for (index, key), pieces in self._pieces.items():
            block, whole = self._blocks[index], "".join(pieces)
            if key != "partial_json":
                block[key] = (block.get(key) or "") + whole
            elif whole:
                parsed = as_object(whole)
                block["input"] = parsed or {}
                arguments[index] = whole if parsed is None else parsed
        blocks = list(self._blocks.values())
        explanation = dig(self._message, "stop_details", "explanation")
        return self._reply(
            _STOPS.get(reason),
            f"{reason}: {explanation}" if explanation else reason,
            text=_text(blocks),
            calls=[
                tool_call(block.get("id"), block["name"], arguments.get(index, block.get("input")))
                for index, block in self._blocks.items()
                if _is_call(block)
            ],
            native=blocks,
            response_id=self._message.get("id"),
            cache_reported="cache_read_input_tokens" in self.counts,
            diagnostic=dig(self._message, "diagnostics", "cache_miss_reason", "type") or "",
        )


def _text(blocks: list[Json]) -> str:
    return "".join(block["text"] for block in blocks if block.get("type") == "text")
