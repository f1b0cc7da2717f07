"""Gemini's generateContent protocol."""

from warmloop.providers import schemas
from warmloop.providers.base import Reply, Request, Stop
from warmloop.providers.errors import PermanentError
from warmloop.providers.failures import Failure
from warmloop.providers.models import Model
from warmloop.providers.reading import Call, Reader, count, cut_short, dig, first_choice, tool_call
from warmloop.providers.transcript import EMPTY, Transcript, replayed, said
from warmloop.providers.wire import Json, as_object, latest, loads, splice, with_extra
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Media, Message, ToolCall
from warmloop.records.model import Settings
from warmloop.records.usage import Usage

STORED = "cachedContent"
_PREFIX = ("systemInstruction", "tools", "toolConfig")
_UNSIGNED = "skip_thought_signature_validator"
_BUDGETS = {"none": 0, "minimal": 512, "low": 2_048, "medium": 8_192}
_MAX_BUDGET = 24_576
_FILTERS = (
    "SAFETY",
    "RECITATION",
    "BLOCKLIST",
    "PROHIBITED_CONTENT",
    "SPII",
    "LANGUAGE",
    "ESCALATION",
    "MODEL_ARMOR",
)
# A reply that is still at CONTINUATION has used up its requests.
_STOPS: dict[str, Stop] = {"STOP": "end", "MAX_TOKENS": "length", "CONTINUATION": "length"}
_PERMANENT = ("MISSING_THOUGHT_SIGNATURE", "PUP_LIMITED_DISABLED")


def build(
    request: Request, hint: PromptCacheHint | None, model: Model, *, path: str, stream: bool, token: str = ""
) -> Call:
    head = _head(request, model)
    # A request that names a cache may not set the tool mode.
    stored = bool(hint and request.stored_cache and STORED not in hint.omit and not request.forbid_tools)
    if stored:
        head = {key: value for key, value in head.items() if key not in _PREFIX} | {
            STORED: request.stored_cache
        }
    elif request.forbid_tools and request.tools:
        head["toolConfig"] = {"functionCallingConfig": {"mode": "NONE"}}
    if request.ping:
        head["generationConfig"]["maxOutputTokens"] = 1
    if token:
        head["continuationToken"] = token
    return Call(
        path=f"{path}:streamGenerateContent?alt=sse" if stream else f"{path}:generateContent",
        body=splice(head, "contents", _TRANSCRIPT.items(request.messages, request.tail)),
        stream=stream,
        fields=(STORED,) if stored else (),
        lifetime=hint.ttl_seconds if hint and stored else None,
    )


def prefix(request: Request, model: Model) -> Json:
    """What an uploaded cache holds, and a request that names it leaves out."""
    return {key: value for key, value in _head(request, model).items() if key in _PREFIX}


def _head(request: Request, model: Model) -> Json:
    head: Json = {"generationConfig": _generation(request.settings, model)}
    if system := schemas.system_prompt(request, enforced=True):
        head["systemInstruction"] = {"parts": [{"text": system}]}
    if request.tools:
        declarations = [schemas.declaration(tool, "parametersJsonSchema") for tool in request.tools]
        head["tools"] = [{"functionDeclarations": declarations}]
    return with_extra(head, request.settings.extra_body)


def _generation(settings: Settings, model: Model) -> Json:
    config: Json = {"maxOutputTokens": settings.max_output_tokens or model.default_output}
    if (effort := settings.reasoning_effort) and model.thinking_budget:
        config["thinkingConfig"] = {"thinkingBudget": _BUDGETS.get(effort, _MAX_BUDGET)}
    elif effort:
        config["thinkingConfig"] = {"thinkingLevel": effort.upper()}
    if settings.output_schema:
        config |= {
            "responseMimeType": "application/json",
            "responseJsonSchema": loads(settings.output_schema),
        }
    return config


def _encode(message: Message) -> list[Json]:
    if message.role == "assistant":
        return [{"role": "model", "parts": _assistant(message) or [_part(EMPTY)]}]
    if message.role == "user":
        return [{"role": "user", "parts": [_part(part) for part in said(message) or [EMPTY]]}]
    response = {"error" if message.is_error else "output": message.text}
    return [{"functionResponse": {"id": message.call_id, "name": message.name, "response": response}}]


def _assistant(message: Message) -> list[Json]:
    if message.native:
        parts = replayed(message, lambda part: "functionCall" in part, _with_id)
        # A part that holds only a signature is refused, and so is an unsigned empty text.
        return [
            part for part in parts if part.keys() - {"thought", "thoughtSignature"} and not _is_blank(part)
        ]
    calls = [
        _with_id({"functionCall": {"name": call.name, "args": as_object(call.arguments) or {}}}, call)
        for call in message.tool_calls
    ]
    if calls:
        calls[0]["thoughtSignature"] = _UNSIGNED
    return [_part(message.text), *calls] if message.text.strip() else calls


def _with_id(part: Json, call: ToolCall) -> Json:
    return part | {"functionCall": part["functionCall"] | {"id": call.id}}


def _is_blank(part: Json) -> bool:
    return part.get("text") == "" and "thoughtSignature" not in part


def _is_plain(part: Json) -> bool:
    return "text" in part and part.keys() <= {"text", "thought"}


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"text": part}
    return {"inlineData": {"mimeType": part.media_type, "data": part.data}}


# Only some models take media inside a function response. All take it in a content that follows.
_TRANSCRIPT = Transcript(_encode, results=b'{"role":"user","parts":[%b]}', media_in_results=False)


class GeminiReader(Reader):
    """A whole body is read as a single chunk."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._parts: list[Json] = []
        self._ending: Json = {}
        self._earlier = Usage()

    def feed(self, event: Json) -> str:
        if event.get("error"):
            raise Failure(200, event)
        self.began = True
        latest(self.counts, event.get("usageMetadata"))
        candidate = first_choice(event.get("candidates"))
        latest(
            self._ending,
            {key: candidate.get(key) for key in ("finishReason", "finishMessage", "continuationToken")},
        )
        latest(
            self._ending,
            {"id": event.get("responseId"), "blocked": dig(event, "promptFeedback", "blockReason")},
        )
        parts = dig(candidate, "content", "parts") or []
        text = _text(parts)
        for part in parts:
            last = self._parts[-1] if self._parts else {}
            # A signed part is never merged with another.
            if _is_plain(part) and _is_plain(last) and part.get("thought") == last.get("thought"):
                last["text"] += part["text"]
            elif not _is_blank(part):
                self._parts.append(part)
        return text

    def resume(self) -> str:
        """The token that continues an unfinished reply, if any. The next request is counted on top."""
        token: str = self._ending.get("continuationToken", "")
        if self._ending.get("finishReason") != "CONTINUATION" or not token:
            return ""
        self._earlier = self.usage()
        # Not empty, so that a failure of the next request still reports what the earlier ones used.
        self._ending, self.counts = {}, {"promptTokenCount": 0}
        return token

    def usage(self) -> Usage:
        counts = self.counts
        prompt = count(counts.get("promptTokenCount")) + count(counts.get("toolUsePromptTokenCount"))
        thoughts = count(counts.get("thoughtsTokenCount"))
        output = count(counts.get("candidatesTokenCount")) + thoughts
        return self._earlier + self._usage(
            prompt, counts.get("cachedContentTokenCount"), 0, 0, output, thoughts
        )

    def reply(self) -> Reply:
        ending = self._ending
        reason = ending.get("blocked") or ending.get("finishReason")
        if not reason:
            raise cut_short()
        detail = f"{reason}: {ending['finishMessage']}" if "finishMessage" in ending else reason
        if reason in _PERMANENT:
            raise PermanentError(f"The reply ended with {detail}")
        filtered = "blocked" in ending or reason in _FILTERS or reason.startswith("IMAGE_")
        calls = [part["functionCall"] for part in self._parts if "functionCall" in part]
        return self._reply(
            "refusal" if filtered else _STOPS.get(reason),
            detail,
            text=_text(self._parts),
            calls=[tool_call(call.get("id"), call["name"], call.get("args")) for call in calls],
            native=self._parts,
            response_id=ending.get("id"),
            # The cached count is absent, not zero, on a miss.
            cache_reported="promptTokenCount" in self.counts,
        )


def _text(parts: list[Json]) -> str:
    return "".join(part.get("text") or "" for part in parts if not part.get("thought"))
