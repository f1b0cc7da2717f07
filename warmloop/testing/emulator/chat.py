"""Chat Completions, on OpenAI and Azure and on compatible servers."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, TypeAlias

from warmloop.testing.emulator import openai
from warmloop.testing.emulator.caching import Bill, automatic
from warmloop.testing.emulator.faults import Rejected
from warmloop.testing.emulator.prompt import Block, Json, Prompt, as_message, dumps, parts_of, unpaired
from warmloop.testing.emulator.protocol import MIDWAY
from warmloop.testing.emulator.script import THOUGHT, pieces

Marks: TypeAlias = Callable[[Json], list[str]]
STOPS = {"overflow": "length", "pause": "length", "refusal": "stop", "malformed": "error"}


def _reasoning(message: Json, path: str) -> Iterator[Block]:
    if text := message.get("reasoning_content"):
        yield Block("assistant", "reasoning", text, path=path)
    for detail in message.get("reasoning_details") or ():
        signature = detail.get("signature") or detail.get("data") or ""
        yield Block("assistant", "reasoning", detail.get("text") or "", signature=signature, path=path)


def _message(marks_of: Marks, message: Json, path: str) -> list[Block]:
    role, parts = openai.ROLES[message["role"]], parts_of(message.get("content"))
    if role == "tool":
        marks = [ttl for part in (*parts, message) for ttl in marks_of(part)]
        return [openai.result_block(message["tool_call_id"], parts, marks, path)]
    blocks = list(_reasoning(message, path))
    blocks += [openai.content_block(role, part, marks_of(part), path) for part in parts]
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        blocks.append(Block(role, "call", arguments, call["id"], name, marks=marks_of(call), path=path))
    blocks = blocks or [Block(role, "content", message.get("refusal") or "", path=path)]
    blocks[-1].marks = [*blocks[-1].marks, *marks_of(message)]
    return blocks


def _definition(marks_of: Marks, tool: Json, path: str) -> Block:
    spec = tool.get("function", tool)
    name, marks = spec.get("name", ""), marks_of(tool)
    return Block("system", "definition", dumps(spec), name=name, value=spec, marks=marks, path=path)


def read(marks_of: Marks, body: Json) -> Prompt:
    blocks = [_definition(marks_of, tool, f"tools.{i}") for i, tool in enumerate(body.get("tools") or ())]
    for i, message in enumerate(body["messages"]):
        blocks += as_message(_message(marks_of, message, f"messages.{i}"))
    schema = ((body.get("response_format") or {}).get("json_schema") or {}).get("schema")
    return Prompt(body["model"], blocks, schema, body.get("tool_choice") != "none")


class Chat(openai.OpenAI):
    lifetimes = ("30m",)
    option_names = ("mode", "ttl")
    errors: ClassVar = openai.OpenAI.errors | {
        "unknown_model": ("The model `{model}` does not exist.", 404, "model_not_found"),
        "overflow": (
            "This model's maximum context length is {window} tokens. "
            "However, your messages resulted in {tokens} tokens.",
            400,
            "context_length_exceeded",
        ),
    }

    def reader(self) -> Callable[[Json], Prompt]:
        body = self.body
        self.take_settings(body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort"))
        self.limit = body.get("max_completion_tokens", body.get("max_tokens"))
        self.exchange.ping = self.limit == 1
        return partial(read, self.marker_style())

    def marker_style(self) -> Marks:
        """Take in what the server behind this protocol does differently, and say how it reads markers."""
        return openai.marks_of

    def check(self) -> None:
        self.check_settings()
        if self.traits.reasons and "max_tokens" in self.body:
            message = "Unsupported parameter: 'max_tokens' is not supported with this model."
            raise Rejected(message, code="unsupported_parameter", param="max_tokens")
        # Before gpt-5.6, reasoning is off unless it is asked for.
        reasons = self.thinks and (self.traits.breakpoints or (self.effort and self.traits.version >= (5, 4)))
        if reasons and self.body.get("tools"):
            message = f"Function tools with reasoning_effort are not supported for {self.family}."
            raise Rejected(message, param="reasoning_effort")
        self.check_messages()

    def check_messages(self) -> None:
        if not self.body["messages"]:
            raise Rejected("Invalid 'messages': empty array.", code="empty_array", param="messages")
        if self.limit is not None and self.limit < 1:
            raise Rejected("Invalid output limit: expected a value >= 1.", code="integer_below_min_value")
        if (odd := unpaired(self.blocks)) and odd.kind == "call":
            raise Rejected(
                "An assistant message with 'tool_calls' must be followed by tool messages responding to "
                f"each 'tool_call_id'. The following tool_call_ids did not have response messages: {odd.id}"
            )
        if odd:
            raise Rejected("Messages with role 'tool' must be a response to a message with 'tool_calls'.")

    def cache_scope(self) -> list[object]:
        names = ("prompt_cache_key", "response_format", "parallel_tool_calls", "verbosity", "service_tier")
        return [self.effort, *map(self.body.get, names)]

    def look_up(self) -> Bill:
        return self.cached(self.prefix(self.blocks, self.cache_scope()))

    def reasoning(self) -> tuple[Json, list[Json]]:
        """The fields that show reasoning in a message, and the deltas that stream them."""
        return {}, []

    def usage(self) -> Json:
        exchange = self.exchange
        return {
            "prompt_tokens": exchange.input_tokens,
            "completion_tokens": exchange.output_tokens,
            "total_tokens": exchange.input_tokens + exchange.output_tokens,
            "prompt_tokens_details": {"cached_tokens": exchange.read, "cache_write_tokens": exchange.written},
            "completion_tokens_details": {"reasoning_tokens": self.thought_tokens},
        }

    def reply(self) -> Json:
        say = self.say
        message: Json = {
            "role": "assistant",
            "content": say.text or (None if say.calls else ""),
            "refusal": None,
        }
        if say.stop == "refusal":
            message |= {"content": None, "refusal": say.text or "I can't help with that."}
        if say.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.raw}}
                for call in say.calls
            ]
        stop = STOPS.get(say.stop, say.stop) if say.stop else "tool_calls" if say.calls else "stop"
        return {
            "id": f"chatcmpl-{self.id}",
            "object": "chat.completion",
            "created": int(self.exchange.at),
            "model": self.family,
            "choices": [{"index": 0, "message": message | self.reasoning()[0], "finish_reason": stop}],
            "usage": self.usage(),
        }

    def streams_usage(self) -> bool:
        return bool((self.body.get("stream_options") or {}).get("include_usage"))

    def events(self, reply: Json) -> Iterator[Json]:
        head = reply | {"object": "chat.completion.chunk", "usage": None}
        choice = reply["choices"][0]

        def chunk(delta: Json, finish: str | None = None) -> Json:
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

        yield chunk({"role": "assistant", "content": ""})
        yield from map(chunk, self.reasoning()[1])
        for delta in _deltas(choice["message"]):
            yield chunk(delta)
            yield MIDWAY
        yield chunk({}, choice["finish_reason"])
        if self.streams_usage():
            yield head | {"choices": [], "usage": reply["usage"]}

    def closing(self) -> bytes:
        return b"data: [DONE]\n\n"


def _deltas(message: Json) -> Iterator[Json]:
    for field in ("content", "refusal"):
        yield from ({field: piece} for piece in pieces(message[field] or ""))
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
        for piece in pieces(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


class Compatible(Chat):
    """A server like vLLM, or DeepSeek's if the model's name starts with `deepseek`. It needs no key."""

    def marker_style(self) -> Marks:
        self.deepseek = self.model.startswith("deepseek")
        self.thinks = self.deepseek and (self.body.get("thinking") or {}).get("type") != "disabled"
        self.window = 1_000_000 if self.deepseek else 131_072
        if self.deepseek:
            self.limit = self.body.get("max_tokens")
        return _no_marks

    def authenticate(self) -> None:
        return

    def check(self) -> None:
        self.check_messages()
        body = self.body
        if self.deepseek and self.prompt.schema:
            raise Rejected("This response_format type is unavailable now")
        if not (self.thinks and body.get("tools")):
            return
        if body.get("tool_choice") not in (None, "auto", "none"):
            raise Rejected("Thinking mode does not support this tool_choice")
        if any(m["role"] == "assistant" and m.get("reasoning_content") is None for m in body["messages"]):
            raise Rejected("The `reasoning_content` in the thinking mode must be passed back to the API.")

    def look_up(self) -> Bill:
        prefix = self.prefix(self.blocks, self.body.get("user_id" if self.deepseek else "cache_salt"))
        grain = 64 if self.deepseek else 16
        return automatic(self.state.entries, prefix, self.exchange.at, ttl=math.inf, grain=grain)

    def reasoning(self) -> tuple[Json, list[Json]]:
        if not self.thinks or self.exchange.ping:
            return {}, []
        return {"reasoning_content": THOUGHT}, [{"reasoning_content": piece} for piece in pieces(THOUGHT)]

    def usage(self) -> Json:
        usage, read = super().usage(), self.exchange.read
        if not self.state.report_cache_counts:
            return usage | {"prompt_tokens_details": None}
        if self.deepseek:
            missed = self.exchange.input_tokens - read
            usage |= {"prompt_cache_hit_tokens": read, "prompt_cache_miss_tokens": missed}
        return usage | {"prompt_tokens_details": {"cached_tokens": read}}

    def unsupported(self, field: str, path: str) -> Rejected:
        return Rejected(f"Unsupported parameter: {field}", code="detail")

    def error_body(self, error: Rejected) -> Json:
        return {"detail": error.message} if error.code == "detail" else super().error_body(error)


def _no_marks(part: Json) -> list[str]:
    return []
