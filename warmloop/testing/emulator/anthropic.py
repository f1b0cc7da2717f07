"""Anthropic's Messages API, on the Claude API, Vertex and Bedrock."""

import base64
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

from warmloop.testing.emulator import claude, models
from warmloop.testing.emulator.caching import Bill
from warmloop.testing.emulator.faults import Rejected
from warmloop.testing.emulator.prompt import (
    Block,
    Json,
    Kind,
    Media,
    Prompt,
    Role,
    as_message,
    digest,
    dumps,
    parts_of,
    unpaired,
    without_old_reasoning,
)
from warmloop.testing.emulator.protocol import MIDWAY, Protocol
from warmloop.testing.emulator.script import THOUGHT, pieces

STOPS = {
    "length": "max_tokens",
    "pause": "pause_turn",
    "overflow": "model_context_window_exceeded",
    "malformed": "schema_enforcement_failed",
}
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
FIRST_API_VERSION = "2023-06-01"


def _unmarked(part: Json) -> Json:
    return {key: value for key, value in part.items() if key != "cache_control"}


def _content(parts: list[Json]) -> tuple[str, list[Media]]:
    texts, media = [], []
    for part in parts:
        if part["type"] == "text":
            texts.append(part["text"])
        elif part["type"] not in ("image", "document"):
            texts.append(dumps(_unmarked(part)))
        elif (source := part["source"])["type"] == "text":
            texts.append(source["data"])
        else:
            default = "image/*" if part["type"] == "image" else "application/pdf"
            media.append(Media(source.get("media_type", default), source.get("data") or dumps(source)))
    return "\n\n".join(texts), media


def _block(role: Role, part: Json, path: str) -> Block:
    kind, marks = part["type"], claude.marks_of(part)
    if kind == "tool_use":
        value = part["input"]
        if not isinstance(value, dict):
            raise Rejected(f"{path}.tool_use.input: Input should be a valid dictionary")
        return Block(
            role, "call", dumps(value), part["id"], part["name"], value=value, marks=marks, path=path
        )
    if kind == "tool_result":
        inner = parts_of(part.get("content"))
        (text, media), failed = _content(inner), bool(part.get("is_error"))
        marks = claude.marks_of(*inner) + marks
        return Block(
            "tool", "result", text, part["tool_use_id"], media=media, is_error=failed, marks=marks, path=path
        )
    if kind in ("thinking", "redacted_thinking"):
        signature = part["signature" if kind == "thinking" else "data"]
        return Block(role, "reasoning", part.get("thinking", ""), signature=signature, marks=marks, path=path)
    text, media = _content([part])
    return Block(role, "content", text, media=media, marks=marks, path=path)


def _definition(tool: Json, path: str) -> Block:
    kind: Kind = "deferred" if tool.get("defer_loading") else "definition"
    value, name = _unmarked(tool), tool.get("name", "")
    return Block("system", kind, dumps(value), name=name, value=value, marks=claude.marks_of(tool), path=path)


def read(model: str, body: Json) -> Prompt:
    blocks = [_definition(tool, f"tools.{i}") for i, tool in enumerate(body.get("tools") or ())]
    blocks += [_block("system", part, f"system.{i}") for i, part in enumerate(parts_of(body.get("system")))]
    for i, message in enumerate(body["messages"]):
        role, parts = message["role"], parts_of(message["content"])
        blocks += as_message(_block(role, part, f"messages.{i}.content.{j}") for j, part in enumerate(parts))
    schema = ((body.get("output_config") or {}).get("format") or {}).get("schema")
    return Prompt(model, blocks, schema, (body.get("tool_choice") or {}).get("type") != "none")


class Messages(Protocol):
    call_prefix = "toolu_"
    lacks: ClassVar[tuple[str, ...]] = ()
    """The top-level fields that this platform does not take."""
    merges_runs = True
    errors: ClassVar = {
        "overloaded": ("Overloaded", 529, None),
        "server_error": ("Internal server error", 500, None),
        "rate_limit": ("This request would exceed your organization's rate limit.", 429, None),
        "quota": ("You have reached your API usage limits.", 429, "enforced_spend_limit_reached"),
        "bad_key": ("API key is invalid.", 401, None),
        "unknown_model": ("model: {model}", 404, None),
        "overflow": ("prompt is too long: {tokens} tokens > {window} maximum", 400, None),
    }

    @property
    def account(self) -> bytes:
        return digest(super().account, self.exchange.headers.get("anthropic-workspace-id"))

    def reader(self) -> Callable[[Json], Prompt]:
        body = self.body
        self.model = self.model or body["model"]
        self.traits = models.claude(self.model)
        self.window, self.limit = self.traits.window, body["max_tokens"]
        self.stream = bool(body.get("stream")) or "stream" in self.route.get("verb", "")
        self.exchange.ping = self.limit <= (body.get("thinking") or {}).get("budget_tokens", 0) + 1
        default = "adaptive" if self.traits.thinks_by_default else "disabled"
        self.thinking: Json = body.get("thinking") or {"type": default}
        self.thinks = self.thinking["type"] != "disabled"
        self.choice: Json = body.get("tool_choice") or {"type": "auto"}
        self.output: Json = body.get("output_config") or {}
        return partial(read, self.model)

    def check(self) -> None:
        self._check_settings()
        for ttl in claude.marks_of(self.body):
            claude.mark_tail(self.blocks, ttl)
        claude.check_markers(self.blocks)
        self._check_messages()
        if self.state.check_signatures:
            drop = self.thinking.get("block_binding", {}).get("prefix_mismatch_behavior") == "drop_block"
            self.blocks = claude.check_thinking(self.blocks, bound=self.traits.binds_thinking, drop=drop)
            self.exchange.dropped_reasoning = len(self.prompt.blocks) - len(self.blocks)
        self.signed = self.blocks
        if not self.traits.keeps_thinking:
            self.blocks = without_old_reasoning(self.blocks)

    def _check_settings(self) -> None:
        body, traits, mode = self.body, self.traits, self.thinking["type"]
        version = body.get("anthropic_version") or self.exchange.headers.get("anthropic-version")
        removed = () if version == FIRST_API_VERSION else ("temperature", "top_p", "top_k")
        for name in (*self.lacks, *removed):
            if name in body:
                raise self.unsupported(name, name)
        if not 0 <= body["max_tokens"] <= traits.max_output:
            raise Rejected(f"max_tokens: {self.limit} is not between 0 and {traits.max_output}")
        modes = {
            "disabled": not traits.always_thinks,
            "enabled": traits.budget_thinking,
            "adaptive": traits.adaptive_thinking,
        }
        if not modes.get(mode, True):
            raise Rejected(f'"thinking.type.{mode}" is not supported for this model.')
        forced = self.choice["type"] in ("any", "tool")
        if forced and not traits.forces_tools:
            raise Rejected('tool_choice: type "tool" and "any" are not supported for this model.')
        needs_output = {
            "stream": self.stream,
            "thinking.type enabled": mode == "enabled",
            "output_config.format": self.output.get("format"),
            "a forced tool_choice": forced,
        }
        for name, present in needs_output.items():
            if present and self.limit == 0:
                raise Rejected(f"max_tokens: 0 cannot be used with {name}.")

    def _check_messages(self) -> None:
        messages = self.body["messages"]
        if not messages:
            raise Rejected("messages: at least one message is required")
        for i, message in enumerate(messages):
            role = message["role"]
            if role not in ("user", "assistant") and not (role == "system" and self.traits.system_messages):
                raise Rejected(f"messages.{i}: role '{role}' is not supported on this model")
            if not message["content"] and (role == "user" or (role == "assistant" and i + 1 < len(messages))):
                raise Rejected(
                    f"messages.{i}: all messages must have non-empty content "
                    "except for the optional final assistant message"
                )
        for block in self.blocks:
            if block.kind == "content" and not (block.text or block.media):
                raise Rejected(f"{block.path}: text content blocks must be non-empty")
        if (odd := unpaired(self.blocks)) and odd.kind == "call":
            raise Rejected(
                f"{odd.path}: `tool_use` ids were found without `tool_result` blocks "
                f"immediately after: {odd.id}"
            )
        if odd:
            raise Rejected(f"{odd.path}: unexpected `tool_use_id` found in `tool_result` blocks: {odd.id}")

    def look_up(self) -> Bill:
        thinking = [self.thinking["type"], self.thinking.get("budget_tokens")]
        choice = {key: value for key, value in self.choice.items() if value}
        settings = [thinking, choice, self.output.get("effort") or "high", self.output.get("format")]
        prefix = self.prefix(claude.with_settings(self.blocks, self.body.get("speed"), *settings))
        self.diagnostics = None
        if asked := self.body.get("diagnostics"):
            tools = [block.identity for block in self.blocks if block.kind == "definition"]
            system = [block.identity for block in self.blocks if block.path.startswith("system")]
            other = asked.get("previous_message_id")
            changed, size = self.compare(
                prefix,
                f"msg_{self.id}",
                other,
                model=self.model,
                tools=tools,
                system=system,
                settings=settings,
            )
            self.diagnostics = (changed, size) if other and changed else None
        at, minimum = self.exchange.at, self.traits.minimum
        return claude.look_up(self.state.entries, prefix, at, minimum, merge_runs=self.merges_runs)

    def _diagnostics(self) -> Json | None:
        if self.diagnostics is None:
            return None
        changed, size = self.diagnostics
        if unexplained := {"unknown": "previous_message_not_found", "settings": "unavailable"}.get(changed):
            return {"cache_miss_reason": {"type": unexplained}}
        kind = "messages_changed" if changed == "rest" else f"{changed}_changed"
        return {
            "cache_miss_reason": {"type": kind, "cache_missed_input_tokens": max(0, size - self.bill.read)}
        }

    def _content(self) -> list[Json]:
        say, content = self.say, list[Json]()
        if say.thinking:
            default = "summarized" if self.traits.budget_thinking else "omitted"
            text = "" if self.thinking.get("display", default) == "omitted" else THOUGHT
            signature = claude.sign_thinking(self.signed, text)
            content.append({"type": "thinking", "thinking": text, "signature": signature})
        if say.text:
            content.append({"type": "text", "text": say.text})
        return content + [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.parsed or {}}
            for call in say.calls
        ]

    def reply(self) -> Json:
        say, bill = self.say, self.bill
        stop = STOPS.get(say.stop, say.stop) if say.stop else "tool_use" if say.calls else "end_turn"
        refusal = {"type": "refusal", "category": None, "explanation": "The request was declined."}
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": self._content(),
            "stop_reason": stop,
            "stop_sequence": None,
            "stop_details": refusal if stop == "refusal" else None,
            "diagnostics": self._diagnostics(),
            "usage": {
                "input_tokens": self.exchange.input_tokens - bill.read - bill.written,
                "cache_creation_input_tokens": bill.written,
                "cache_read_input_tokens": bill.read,
                "cache_creation": {
                    "ephemeral_5m_input_tokens": bill.written - bill.written_long,
                    "ephemeral_1h_input_tokens": bill.written_long,
                },
                "output_tokens": self.exchange.output_tokens,
                "output_tokens_details": {"thinking_tokens": self.thought_tokens},
            },
        }

    def events(self, reply: Json) -> Iterator[Json]:
        ending = {key: reply[key] for key in ("stop_reason", "stop_sequence", "stop_details")}
        usage = reply["usage"] | {"output_tokens": 1, "output_tokens_details": None}
        start: Json = reply | dict.fromkeys(ending) | {"content": [], "usage": usage}
        yield {"type": "message_start", "message": start}
        calls = iter(self.say.calls)
        for index, part in enumerate(reply["content"]):
            empty: Json
            if part["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(part["thinking"])]
                deltas.append({"type": "signature_delta", "signature": part["signature"]})
            elif part["type"] == "text":
                empty = {"text": ""}
                deltas = [{"type": "text_delta", "text": piece} for piece in pieces(part["text"])]
            else:
                empty = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces(next(calls).raw)]
            yield {"type": "content_block_start", "index": index, "content_block": part | empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
                if part["type"] != "thinking":
                    yield MIDWAY
            yield {"type": "content_block_stop", "index": index}
        # The totals are repeated, without the split by lifetime.
        totals = {key: value for key, value in reply["usage"].items() if key != "cache_creation"}
        yield {"type": "message_delta", "delta": ending, "usage": totals}
        yield {"type": "message_stop"}

    def unsupported(self, field: str, path: str) -> Rejected:
        return Rejected(f"{path}: Extra inputs are not permitted")

    def error_body(self, error: Rejected) -> Json:
        return error_body(error)


def error_body(error: Rejected) -> Json:
    details = {"details": {"error_code": error.code}} if error.code else {}
    inner = {"type": ERROR_TYPES.get(error.status, "api_error"), "message": error.message, **details}
    return {"type": "error", "error": inner, "request_id": None if error.status == 401 else "req_emulated"}


class VertexMessages(Messages):
    lacks = ("diagnostics",)


class BedrockMessages(Messages):
    lacks = ("diagnostics", "cache_control")
    merges_runs = False
    stream_type = "application/vnd.amazon.eventstream"
    errors: ClassVar = Messages.errors | {
        "overloaded": ("Bedrock is unable to process your request.", 503, "ServiceUnavailableException"),
        "server_error": ("The system encountered an unexpected error.", 500, "InternalServerException"),
        "rate_limit": ("Too many requests, please wait before trying again.", 429, "ThrottlingException"),
        "quota": ("Your request exceeds the service quota.", 400, "ServiceQuotaExceededException"),
        "bad_key": ("The security token included in the request is invalid.", 403, "AccessDeniedException"),
        "unknown_model": ("The provided model identifier is invalid.", 400, None),
    }

    @property
    def key(self) -> str:
        """A signed request names its access key beside a signature that differs every time."""
        return re.sub(r"^AWS4\S+ Credential=([^/]+)/.*", r"\1", super().key)

    def error_headers(self, error: Rejected) -> dict[str, str]:
        return super().error_headers(error) | {"x-amzn-errortype": error.code or "ValidationException"}

    def error_body(self, error: Rejected) -> Json:
        return {"message": error.message}

    def frame(self, event: Json) -> bytes:
        """One message of AWS's binary event stream. An event without a type is an error."""
        if "type" in event:
            fields = {":message-type": "event", ":event-type": "chunk"}
            event = {"bytes": base64.b64encode(dumps(event).encode()).decode()}
        else:
            fields = {":message-type": "exception", ":exception-type": "serviceUnavailableException"}
        headers = b"".join(
            bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
            for name, value in (fields | {":content-type": "application/json"}).items()
        )
        payload = dumps(event).encode()
        prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
        return message + struct.pack(">I", zlib.crc32(message))
