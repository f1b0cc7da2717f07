"""The Chat Completions protocol, as routers and compatible servers speak it."""

from functools import cache, partial
from typing import Any

from warmloop.providers import gpt, markers, schemas
from warmloop.providers.base import Reply, Request, Stop
from warmloop.providers.errors import TransientError
from warmloop.providers.failures import Failure
from warmloop.providers.models import Model
from warmloop.providers.reading import Call, cut_short, dig, first_choice, tool_call
from warmloop.providers.remote import Fields
from warmloop.providers.transcript import EMPTY, Transcript, data_url, media_of, said
from warmloop.providers.wire import Json, as_object, dumps, latest, loads, splice, with_extra
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Media, Message, ToolCall

_STOPS: dict[str, Stop] = {
    "stop": "end",
    "eos": "end",
    "eos_token": "end",
    "stop_sequence": "end",
    "end_turn": "end",
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "length": "length",
    "model_length": "overflow",
    "content_filter": "refusal",
}
_OUTAGES = ("error", "insufficient_system_resource", "abort")
_MAX_SESSION_CHARS = 256


def build(
    request: Request, hint: PromptCacheHint | None, model: Model, *, stream: bool, router: bool
) -> Call:
    settings = request.settings
    fields = Fields(hint, model.tiers)
    head = _options(request, model, router)
    system = schemas.system_prompt(request, enforced=bool(dig(head, "response_format", "json_schema")))
    takes_markers = model.caching == "cache_control"
    marks = markers.place(request, hint if takes_markers else None, fields, system)
    if marks.tools:
        head["tools"][-1] |= marks.member
    head |= gpt.cache_fields(request, hint, model, fields)
    if hint and router and fields.take("session_id"):
        head["session_id"] = (request.session or hint.prefix_key)[:_MAX_SESSION_CHARS]
    if hint and hint.tenant and not router and fields.take("cache_salt"):
        head["cache_salt"] = hint.tenant
    head = with_extra(head, settings.extra_body)
    if request.ping:
        limits = head.keys() & {"max_tokens", "max_completion_tokens"} or {"max_tokens"}
        head |= dict.fromkeys(limits, gpt.MIN_OUTPUT_TOKENS if model.vendor == "openai" else 1)
    if stream:
        head |= {"stream": True, "stream_options": {"include_usage": True}}

    def mark(item: Json) -> None:
        item["content"] = (
            item["content"] if isinstance(item["content"], list) else [_part(item["content"] or EMPTY)]
        )
        item["content"][-1] |= marks.member

    transcript = _transcript(takes_markers, model.wants_reasoning)
    items = transcript.items(request.messages, request.tail, marks.messages, mark)
    if system:
        member = marks.member if marks.system else gpt.system_breakpoint(hint, model, fields)
        items.insert(0, dumps({"role": "system", "content": [_part(system) | member] if member else system}))
    return fields.call(
        "/chat/completions", splice(head, "messages", items), stream, unasked=not takes_markers
    )


def _options(request: Request, model: Model, router: bool) -> Json:
    settings = request.settings
    options: Json = {"model": settings.model}
    if limit := settings.max_output_tokens:
        # OpenAI's models refuse the old name, and DeepSeek ignores the new one.
        options["max_completion_tokens" if model.vendor == "openai" and not router else "max_tokens"] = limit
    if effort := settings.reasoning_effort:
        options |= {"reasoning": {"effort": effort}} if router else {"reasoning_effort": effort}
    if form := schemas.openai_format(settings.output_schema):
        enforced = {"type": "json_schema", "json_schema": form}
        options["response_format"] = enforced if model.json_schema else {"type": "json_object"}
    if request.tools:
        options["tools"] = [
            {"type": "function", "function": schemas.declaration(tool, "parameters")}
            for tool in request.tools
        ]
        if request.forbid_tools:
            options["tool_choice"] = "none"
    return options


@cache
def _transcript(as_parts: bool, wants_reasoning: bool) -> Transcript:
    return Transcript(partial(_encode, as_parts, wants_reasoning), media_in_results=False)


def _encode(as_parts: bool, wants_reasoning: bool, message: Message) -> list[Json]:
    """Only a part can carry a marker. With `as_parts`, a message keeps its form when its marker moves on."""
    if message.role == "assistant":
        item = _assistant(message)
        if as_parts and item["content"]:
            item["content"] = [_part(item["content"])]
        if wants_reasoning:
            item.setdefault("reasoning_content", "")
        return [item]
    if message.role == "tool":
        text = message.text if message.text.strip() else "(attached below)" if media_of(message) else EMPTY
        return [
            {"role": "tool", "tool_call_id": message.call_id, "content": [_part(text)] if as_parts else text}
        ]
    parts = [_part(part) for part in said(message) or [EMPTY]]
    return [{"role": "user", "content": parts if as_parts or len(parts) > 1 else parts[0].get("text", parts)}]


def _assistant(message: Message) -> Json:
    native = loads(message.native or "{}")
    theirs = iter(native.pop("tool_calls", ()))
    calls = [_call(call, next(theirs, {})) for call in message.tool_calls]
    text = message.text if message.text.strip() else None if calls else EMPTY
    item = {"role": "assistant", "content": text, **native}
    return item | {"tool_calls": calls} if calls else item


def _call(call: ToolCall, native: Json) -> Json:
    # Servers parse the arguments for their chat template, and refuse the request if that fails.
    arguments = "{}" if as_object(call.arguments) is None else call.arguments
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
        **native,
    }


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.media_type == "application/pdf":
        return {
            "type": "file",
            "file": {"filename": part.name or "document.pdf", "file_data": data_url(part)},
        }
    return {"type": "image_url", "image_url": {"url": data_url(part)}}


class ChatReader(gpt.GptReader):
    """A whole message is read as a single delta."""

    _input = "prompt_tokens"
    _output = "completion_tokens"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._about: Json = {}
        self._texts: dict[str, list[str]] = {"content": []}
        self._calls: list[Json] = []
        self._call_at: dict[object, Json] = {}
        self._native: Json = {}
        self._reason = ""
        self._done = False

    def feed(self, event: Json) -> str:
        if usage := event.get("usage"):
            latest(self.counts, usage)
        choice = first_choice(event.get("choices"))
        if error := event.get("error") or choice.get("error"):
            raise Failure(200, {"error": error})
        self._reason = choice.get("finish_reason") or self._reason
        # Usage follows the finish reason, so a stream that has only the reason was cut.
        self._done = self._done or "done" in event or "message" in choice or bool(usage and self._reason)
        delta = choice.get("delta") or choice.get("message")
        if not delta:
            return ""
        self.began = True
        self._about = event
        for key in ("reasoning_content", "reasoning", "refusal"):
            if isinstance(piece := delta.get(key), str):
                self._texts.setdefault(key, []).append(piece)
        for fragment in delta.get("reasoning_details") or ():
            self._add_reasoning(fragment, whole="message" in choice)
        for fragment in delta.get("tool_calls") or ():
            self._add_call(fragment, whole="message" in choice)
        if function := delta.get("function_call"):
            self._add_call({"function": function}, whole=False)
        if extra := delta.get("extra_content"):
            self._native["extra_content"] = extra
        text = _text(delta.get("content")) + (delta.get("refusal") or "")
        self._texts["content"].append(text)
        return text

    def _add_reasoning(self, fragment: Json, *, whole: bool) -> None:
        details = self._native.setdefault("reasoning_details", [])
        last = details[-1] if details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(fragment.get("type", ""))
        same = all(last.get(name) == fragment.get(name) for name in ("type", "index"))
        # A signature closes its block.
        if whole or not key or not same or last.get("signature"):
            details.append(fragment)
        else:
            joined = (last.get(key) or "") + (fragment.get(key) or "")
            latest(last, fragment | {key: joined})

    def _add_call(self, fragment: Json, *, whole: bool) -> None:
        """Some servers give no index, or the same one to every call. A new id then starts a new call."""
        index, call_id = fragment.get("index"), fragment.get("id")
        call = self._call_at.get(index)
        name = dig(fragment, "function", "name")
        if whole or call is None or (name and call_id and call["id"] and call_id != call["id"]):
            call = self._call_at[index] = {"id": "", "name": "", "arguments": [], "native": {}}
            self._calls.append(call)
        call["id"] = call["id"] or call_id
        call["name"] = call["name"] or name
        if piece := dig(fragment, "function", "arguments"):
            call["arguments"].append(piece if isinstance(piece, str) else dumps(piece).decode())
        # Gemini's thought signature.
        if extra := fragment.get("extra_content"):
            call["native"]["extra_content"] = extra

    def reply(self) -> Reply:
        reason = self._reason
        if reason in _OUTAGES:
            raise TransientError(f"The reply ended with {reason}")
        if not (self._done and reason):
            raise cut_short()
        texts = {key: "".join(pieces) for key, pieces in self._texts.items()}
        text, refusal = texts.pop("content"), texts.pop("refusal", "")
        # The plain `reasoning` only repeats the details.
        if "reasoning_details" in self._native or not texts.get("reasoning"):
            texts.pop("reasoning", None)
        native = texts | self._native
        if any(call["native"] for call in self._calls):
            native["tool_calls"] = [call["native"] for call in self._calls]
        return self._reply(
            "refusal" if refusal else _STOPS.get(reason),
            "refusal" if refusal else reason,
            text=text,
            calls=[tool_call(call["id"], call["name"], "".join(call["arguments"])) for call in self._calls],
            native=native,
            response_id=self._about.get("id"),
            cache_reported=self._reads() is not None,
            served_by=str(self._about.get("provider") or ""),
        )


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""
