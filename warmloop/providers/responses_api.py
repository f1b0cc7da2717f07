"""OpenAI's Responses protocol."""

from collections.abc import Sequence

from warmloop.providers import gpt, schemas
from warmloop.providers.base import Reply, Request, Stop
from warmloop.providers.failures import Failure
from warmloop.providers.models import Model
from warmloop.providers.reading import Call, count, cut_short, dig, tool_call
from warmloop.providers.remote import Fields
from warmloop.providers.transcript import EMPTY, Transcript, data_url, last_reply, media_of, replayed, said
from warmloop.providers.wire import Json, dumps, latest, loads, splice, with_extra
from warmloop.records.base import digest
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Media, Message
from warmloop.records.model import Settings

_MAX_ID_CHARS = 64
_INCOMPLETE: dict[str, Stop] = {
    "max_output_tokens": "length",
    "max_messages": "length",
    "reasoning_deadline_exceeded": "length",
    "content_filter": "refusal",
}


def build(request: Request, hint: PromptCacheHint | None, model: Model, *, stream: bool, chain: bool) -> Call:
    """With `chain`, send only what follows the stored response that `can_chain` found."""
    fields = Fields(hint, model.tiers)
    head = _options(request.settings, model)
    system = schemas.system_prompt(request, enforced="text" in head)
    if request.tools:
        # Responses makes a tool strict unless told not to, which would turn optional arguments into required.
        head["tools"] = [
            {"type": "function", **schemas.declaration(tool, "parameters"), "strict": False}
            for tool in request.tools
        ]
        if request.forbid_tools:
            head["tool_choice"] = "none"
    head |= gpt.cache_fields(request, hint, model, fields)
    last = last_reply(request.messages)
    previous = "" if last is None else request.messages[last].response_id
    if model.caching == "breakpoint" and (options := _cache_options(request, fields, previous)):
        head[gpt.OPTIONS] = head.get(gpt.OPTIONS, {}) | options
    head = with_extra(head, request.settings.extra_body)
    if request.ping and not dig(head, gpt.OPTIONS, "prewarm"):
        head["max_output_tokens"] = gpt.MIN_OUTPUT_TOKENS
    if stream:
        head["stream"] = True
    if chain and last is not None:
        head["previous_response_id"] = previous
        items = _TRANSCRIPT.items(request.messages[last + 1 :], request.tail)
    else:
        items = _TRANSCRIPT.items(request.messages, request.tail)
        if system:
            # From gpt-6.2, `instructions` is placed after the input and is never cached.
            part = _part(system) | gpt.system_breakpoint(hint, model, fields)
            content = [part] if "prompt_cache_breakpoint" in part else system
            items.insert(0, dumps({"role": "developer", "content": content}))
    return fields.call("/responses", splice(head, "input", items), stream, unasked=True)


def can_chain(request: Request) -> bool:
    """Only within a turn, and only if the stored response has the call ids that the results will name."""
    last = last_reply(request.messages) if request.settings.chain_responses else None
    if last is None or last + 1 == len(request.messages) or request.messages[last + 1].role != "tool":
        return False
    message = request.messages[last]
    stored = [item.get("call_id") for item in loads(message.native) if _is_call(item)]
    return stored == [call.id for call in message.tool_calls]


def lost_chain(failure: Failure) -> bool:
    signs = ("previous_response", "previous response", "zero data retention")
    return failure.status in (400, 404, 422) and any(sign in failure.text for sign in signs)


def output_limit(settings: Settings, model: Model) -> int:
    return max(settings.max_output_tokens or model.default_output, gpt.MIN_OUTPUT_TOKENS)


def _options(settings: Settings, model: Model) -> Json:
    limit = output_limit(settings, model)
    options: Json = {"model": settings.model, "store": settings.chain_responses, "max_output_tokens": limit}
    if settings.reasoning_effort:
        options["reasoning"] = {"effort": settings.reasoning_effort}
    if form := schemas.openai_format(settings.output_schema):
        options["text"] = {"format": {"type": "json_schema", **form}}
    return options


def _cache_options(request: Request, fields: Fields, previous: str) -> Json:
    options: Json = {}
    if fields.take_long(f"{gpt.OPTIONS}.ttl"):
        options["ttl"] = "12h"
    if previous and fields.take(f"{gpt.OPTIONS}.comparison_response_id"):
        options["comparison_response_id"] = previous
    if request.ping and fields.take(f"{gpt.OPTIONS}.prewarm"):
        options["prewarm"] = True
    return options


def _encode(message: Message) -> list[Json]:
    if message.role == "assistant":
        return _assistant(message)
    if message.role == "user":
        return [{"role": "user", "content": [_part(part) for part in said(message) or [EMPTY]]}]
    output = [_part(part) for part in said(message)] if media_of(message) else message.text
    return [{"type": "function_call_output", "call_id": _id(message.call_id), "output": output}]


def _assistant(message: Message) -> list[Json]:
    if message.native:
        items = replayed(message, _is_call, lambda item, call: item | {"call_id": _id(call.id)})
        # A reasoning item is refused without the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
    else:
        items = [_spoken(message.text)] if message.text.strip() else []
        items += [
            {"type": "function_call", "call_id": _id(call.id), "name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ]
    return items or [_spoken(EMPTY)]


def _spoken(text: str) -> Json:
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.media_type == "application/pdf":
        return {"type": "input_file", "filename": part.name or "document.pdf", "file_data": data_url(part)}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}


def _is_call(item: Json) -> bool:
    return item.get("type") == "function_call"


def _id(call_id: str) -> str:
    return call_id if len(call_id) <= _MAX_ID_CHARS else f"call_{digest(call_id)}"


_TRANSCRIPT = Transcript(_encode, resumes=True)


class ResponsesReader(gpt.GptReader):
    _input = "input_tokens"
    _output = "output_tokens"

    def __init__(self, call: Call, suspect_limit: int | None) -> None:
        super().__init__(call)
        self._suspect_limit = suspect_limit
        """llama.cpp says `completed` also when it stopped at this many tokens."""
        self._response: Json | None = None
        self._items: list[Json] = []
        self._streamed = False

    def feed(self, event: Json) -> str:
        kind = event.get("type")
        if kind == "error" or event.get("error"):
            latest(self.counts, event.get("usage"))
            raise Failure(200, event)
        # These come before the prompt is processed, when its cache entries cannot be read yet.
        if kind in ("response.created", "response.queued", "response.in_progress") or "done" in event:
            return ""
        self.began = True
        match kind:
            case "response.output_text.delta" | "response.refusal.delta":
                self._streamed = True
                return str(event["delta"])
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" | "response.cancelled":
                return self._finish({"status": kind.removeprefix("response."), **event["response"]})
            case None if "output" in event:
                return self._finish(event | {"status": event.get("status") or "completed"})
        return ""

    def _finish(self, response: Json) -> str:
        latest(self.counts, response.get("usage"))
        if response.get("error") or response["status"] == "failed":
            raise Failure(200, response.get("error") or "The response failed")
        self._response = response
        # Some gateways leave the last event's output empty.
        self._items = response.get("output") or self._items
        return "" if self._streamed else _text(self._items)

    def reply(self) -> Reply:
        response = self._response
        if response is None:
            raise cut_short()
        reason = dig(response, "incomplete_details", "reason") or response["status"]
        stop = _INCOMPLETE.get(reason)
        if reason in ("completed", "complete"):
            stop = "end"
            if any(part.get("type") == "refusal" for part in _parts(self._items)):
                stop, reason = "refusal", "refusal"
            elif self._suspect_limit and count(self.counts.get("output_tokens")) >= self._suspect_limit:
                stop, reason = "length", "max_output_tokens"
        # Commentary that precedes an answer is no part of it.
        answer = [item for item in self._items if item.get("phase") == "final_answer"]
        return self._reply(
            stop,
            reason,
            text=_text(answer or self._items),
            calls=[
                tool_call(item.get("call_id"), item["name"], item.get("arguments"))
                for item in self._items
                if _is_call(item)
            ],
            native=self._items,
            response_id=response.get("id"),
            cache_reported=self._reads() is not None,
            diagnostic=_diagnostic(response),
        )


def _parts(items: Sequence[Json]) -> list[Json]:
    return [part for item in items if item.get("type") == "message" for part in item.get("content") or ()]


def _text(items: Sequence[Json]) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in _parts(items))


def _diagnostic(response: Json) -> str:
    changes = response.get("input_transformations") or ()
    dropped = (f"reasoning dropped: {change.get('reason')}" for change in changes)
    reasons = (dig(response, "prompt_cache_diagnostics", "reason"), *dropped)
    return "; ".join(dict.fromkeys(filter(None, reasons)))
