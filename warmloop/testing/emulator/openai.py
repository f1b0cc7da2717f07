"""What Responses and Chat Completions share: OpenAI's errors, cache fields and cache, on Azure too."""

from collections.abc import Sequence
from typing import ClassVar

from warmloop.testing.emulator import models
from warmloop.testing.emulator.caching import Bill, Prefix, at_points, automatic, live_entries
from warmloop.testing.emulator.faults import Rejected, find_field
from warmloop.testing.emulator.prompt import Block, Json, Media, Role, dumps
from warmloop.testing.emulator.protocol import Protocol

LIFETIMES = {"30m": 1800.0, "12h": 43200.0}
RETENTION = {"in_memory": 300.0, "24h": 1800.0}
"""What the older models usually keep an idle entry for."""
MINIMUM = 1024
ROLES: dict[str, Role] = {
    "developer": "system",
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
MARKER = "prompt_cache_breakpoint"
CACHE_FIELDS = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")


def marks_of(part: Json) -> list[str]:
    """An empty lifetime stands for the request's own."""
    return [part[MARKER].get("ttl", "")] if part.get(MARKER) else []


def _text(part: Json) -> str:
    return str(part.get("text") or part.get("refusal") or "")


def _media(part: Json) -> list[Media]:
    kind = part["type"]
    if kind in ("text", "input_text", "output_text", "refusal"):
        return []
    # Chat Completions nests a part's fields under its type.
    fields = part.get(kind, part)
    data = next((fields[key] for key in ("url", "image_url", "file_data", "data") if fields.get(key)), "")
    if data.startswith("data:"):
        return [Media(data[5 : data.index(";")], data)]
    default = "image/*" if "image" in kind else "audio/*" if "audio" in kind else "application/pdf"
    return [Media(default, data or dumps([fields.get("file_id"), fields.get("file_url")]))]


def content_block(role: Role, part: Json, marks: list[str], path: str, phase: str = "") -> Block:
    return Block(role, "content", _text(part), name=phase, media=_media(part), marks=marks, path=path)


def result_block(call_id: str, parts: list[Json], marks: list[str], path: str) -> Block:
    text = "\n\n".join(filter(None, map(_text, parts)))
    media = [item for part in parts for item in _media(part)]
    return Block("tool", "result", text, call_id, media=media, marks=marks, path=path)


def _message_ends(blocks: Sequence[Block]) -> tuple[list[int], list[int]]:
    """Where implicit mode may write: after the opening developer messages, and after users and results."""
    head = next((i for i, block in enumerate(blocks) if block.role != "system"), len(blocks))
    opening = [head - 1] if head and blocks[head - 1].kind == "content" else []
    ends = [
        i
        for i, (block, after) in enumerate(zip(blocks, [*blocks[1:], None], strict=True))
        if block.role in ("user", "tool")
        and (after is None or after.role != block.role or (after.opens and block.role == "user"))
    ]
    return opening, ends


class OpenAI(Protocol):
    errors: ClassVar[dict[str, tuple[str, int, str | None]]] = {
        "overloaded": ("Our servers are currently overloaded.", 503, "server_is_overloaded"),
        "server_error": ("The server had an error while processing your request.", 500, "server_error"),
        "rate_limit": ("Rate limit reached for {model} on tokens per min.", 429, "rate_limit_exceeded"),
        "quota": ("You exceeded your current quota, please check your plan.", 429, "insufficient_quota"),
        "bad_key": ("Incorrect API key provided.", 401, "invalid_api_key"),
    }
    lifetimes: ClassVar[tuple[str, ...]] = ("30m", "12h")
    option_names: ClassVar[tuple[str, ...]] = ("mode", "ttl", "prewarm", "comparison_response_id")

    @property
    def azure(self) -> bool:
        return self.exchange.vendor == "azure"

    def take_settings(self, effort: str | None) -> None:
        body = self.body
        self.model, self.stream, self.effort = str(body["model"]), bool(body.get("stream")), effort
        self.family = self.state.deployments.get(self.model, self.model) if self.azure else self.model
        self.traits = models.gpt(self.family)
        self.window = self.traits.window
        self.thinks = self.traits.reasons and effort != "none"
        self.options: Json = dict(body.get("prompt_cache_options") or {})

    def check_settings(self) -> None:
        body, version = self.body, self.traits.version
        if self.effort == "none" and self.traits.always_reasons:
            message = f"Unsupported value: 'none' is not supported with the '{self.family}' model."
            raise Rejected(message, code="unsupported_value", param="reasoning.effort")
        marks = [ttl for block in self.blocks for ttl in block.marks]
        sent = [name for name in CACHE_FIELDS if body.get(name) is not None] + [MARKER] * bool(marks)
        foreign = self.azure and self.model in self.state.deployments and not models.is_openai(self.family)
        for name in sent:
            if foreign:
                raise self.unsupported(name, name)
            if name in ("prompt_cache_options", MARKER) and not self.traits.breakpoints:
                raise not_on_this_model(name)
        strangers: list[str] = [
            name for name in ("cache_control", "cache_salt", "session_id") if name in body
        ]
        strangers += [
            f"prompt_cache_options.{name}" for name in self.options if name not in self.option_names
        ]
        if path := next(iter(strangers), None) or find_field(body.get("tools"), MARKER, "tools"):
            raise unknown_parameter(path)
        if len(body.get("prompt_cache_key") or "") > 64:
            message = "Invalid 'prompt_cache_key': string too long. Expected a string with maximum length 64."
            raise Rejected(message, code="string_above_max_length", param="prompt_cache_key")
        if body.get("prompt_cache_retention") == "in_memory" and version >= (5, 5):
            message = "This model is compatible only with 24h extended prompt caching"
            raise Rejected(message, code="invalid_parameter", param="prompt_cache_retention")
        _one_of("prompt_cache_retention", body.get("prompt_cache_retention"), list(RETENTION))
        _one_of("prompt_cache_options.mode", self.options.get("mode"), ["implicit", "explicit"])
        _one_of("prompt_cache_options.ttl", self.options.get("ttl"), self.lifetimes)
        for ttl in marks:
            _one_of(f"{MARKER}.ttl", ttl, list(LIFETIMES))

    def cached(self, prefix: Prefix) -> Bill:
        if self.traits.breakpoints:
            return self._at_breakpoints(prefix)
        default = "in_memory" if self.azure and self.traits.version < (5, 5) else "24h"
        ttl = RETENTION[self.body.get("prompt_cache_retention") or default]
        grain = 2048 if self.traits.version == (5, 5) else 128
        return automatic(self.state.entries, prefix, self.exchange.at, ttl=ttl, grain=grain, minimum=MINIMUM)

    def _at_breakpoints(self, prefix: Prefix) -> Bill:
        at, short, default = self.exchange.at, LIFETIMES["30m"], self.options.get("ttl") or "30m"
        marked = [(i, LIFETIMES[b.marks[-1] or default]) for i, b in enumerate(prefix.blocks) if b.marks]
        tried = [index for index, _ in marked[:2] + marked[-50:]]
        points = dict(marked[-4:])
        if self.options.get("mode") != "explicit":
            opening, ends = _message_ends(prefix.blocks)
            tried += opening + ends[-21:]
            points = dict(marked[-3:])
            for index in (opening + ends)[-1:]:
                points[index] = max(points.get(index, 0), LIFETIMES[default])
        points = {index: ttl for index, ttl in points.items() if prefix.ends[index] >= MINIMUM}
        # Asking 12h over a live 30m entry writes all of it again.
        long = max((index for index, ttl in points.items() if ttl > short), default=-1)
        found = live_entries(self.state.entries, prefix, tried, at)
        upgraded = long >= 0 and (long not in found or found[long].ttl == short)
        hits = {i: entry for i, entry in found.items() if entry.ttl > short or not upgraded}
        for index, entry in hits.items():
            entry.renew(at, entry.ttl if index <= long else short)
        return at_points(prefix, points, hits, short, at)

    def unsupported(self, field: str, path: str) -> Rejected:
        if not self.azure:
            return not_on_this_model(field)
        return Rejected(
            f"Unrecognized request argument supplied: {field}", code="unrecognized_request_argument"
        )

    def error_body(self, error: Rejected) -> Json:
        by_status = {429: "tokens", 500: "server_error", 503: "service_unavailable_error"}
        kind = error.code if error.code == "insufficient_quota" else by_status.get(error.status)
        inner = {"message": error.message, "type": kind or "invalid_request_error"}
        return {"error": inner | {"param": error.param, "code": error.code}}


def not_on_this_model(field: str) -> Rejected:
    return Rejected(f"{field} is not supported on this model", code="invalid_parameter", param=field)


def unknown_parameter(path: str) -> Rejected:
    return Rejected(f"Unknown parameter: '{path}'.", code="unknown_parameter", param=path)


def _one_of(param: str, value: str | None, allowed: Sequence[str]) -> None:
    if value and value not in allowed:
        message = f"Invalid value: '{value}'. Supported values are: {', '.join(map(repr, allowed))}."
        raise Rejected(message, code="invalid_value", param=param)
