"""OpenAI's Responses API."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

from warmloop.testing.emulator import openai
from warmloop.testing.emulator.caching import Bill
from warmloop.testing.emulator.faults import Rejected
from warmloop.testing.emulator.prompt import (
    Block,
    Json,
    Prompt,
    as_message,
    digest,
    dumps,
    parts_of,
    setting,
    without_old_reasoning,
)
from warmloop.testing.emulator.protocol import MIDWAY
from warmloop.testing.emulator.script import THOUGHT, pieces
from warmloop.testing.emulator.signatures import WIDTH, content_key, short, sign, verify
from warmloop.testing.emulator.state import StoredResponse

LEAST_OUTPUT = 16
INCOMPLETE = {
    "length": "max_output_tokens",
    "overflow": "max_output_tokens",
    "pause": "max_messages",
}
FAILURES = ("malformed", "server_error", "rate_limit_exceeded", "invalid_prompt", "bio_policy")
ROOT = bytes(WIDTH)


def _item(item: Json, path: str) -> list[Block]:
    kind = item.get("type", "message")
    if kind == "function_call":
        return [Block("assistant", "call", item["arguments"], item["call_id"], item["name"], path=path)]
    if kind == "function_call_output":
        parts = parts_of(item["output"])
        marks = [ttl for part in parts for ttl in openai.marks_of(part)]
        return [openai.result_block(item["call_id"], parts, marks, path)]
    if kind == "reasoning":
        signature = item.get("encrypted_content") or ""
        return [Block("assistant", "reasoning", THOUGHT, item.get("id", ""), signature=signature, path=path)]
    if kind != "message":
        return [setting(item)]
    role, phase = openai.ROLES[item["role"]], item.get("phase") or ""
    parts = parts_of(item["content"]) or [{"type": "text"}]
    return [openai.content_block(role, part, openai.marks_of(part), path, phase) for part in parts]


def read_items(items: str | list[Json]) -> list[Block]:
    """A run of the assistant's items is one message."""
    blocks: list[Block] = []
    for i, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        new = _item(item, f"input[{i}]")
        goes_on = new and blocks and new[0].role == blocks[-1].role == "assistant"
        blocks += new if goes_on else as_message(new)
    return blocks


def read(stored: StoredResponse | None, instructions_last: bool, body: Json) -> Prompt:
    turns = [read_items(body.get("input") or [])]
    while stored:
        turns.append(stored.blocks)
        stored = stored.earlier
    blocks = [block for turn in reversed(turns) for block in turn]
    if text := body.get("instructions"):
        blocks.insert(len(blocks) if instructions_last else 0, Block("system", "content", text))
    schema = ((body.get("text") or {}).get("format") or {}).get("schema")
    tools = [Block("system", "definition", dumps(t), name=t.get("name", "")) for t in body.get("tools") or ()]
    return Prompt(body["model"], tools + blocks, schema, body.get("tool_choice") != "none")


class Responses(openai.OpenAI):
    errors: ClassVar = openai.OpenAI.errors | {
        "unknown_model": ("The requested model '{model}' does not exist.", 400, "model_not_found"),
        "overflow": ("Your input exceeds the context window of this model.", 400, "context_length_exceeded"),
    }

    def reader(self) -> Callable[[Json], Prompt]:
        body = self.body
        self.reasoning: Json = body.get("reasoning") or {}
        self.take_settings(self.reasoning.get("effort"))
        self.limit, self.stores = body.get("max_output_tokens"), body.get("store") is not False
        self.exchange.ping = bool(self.options.get("prewarm")) or self.limit == LEAST_OUTPUT
        self.earlier = self.state.responses.get(digest(self.account, body.get("previous_response_id")))
        self.removed: list[Json] = []
        return partial(read, self.earlier, self.traits.binds_reasoning)

    def check(self) -> None:
        if (lost := self.body.get("previous_response_id")) and self.earlier is None:
            message = f"Previous response with id '{lost}' not found."
            raise Rejected(message, code="previous_response_not_found", param="previous_response_id")
        if self.limit is not None and self.limit < LEAST_OUTPUT:
            message = "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."
            raise Rejected(message, code="integer_below_min_value", param="max_output_tokens")
        if self.options.get("prewarm"):
            self.limit = 0
        self.check_settings()
        self._check_items()
        self._drop_unbound_reasoning()
        default = "all_turns" if self.traits.breakpoints else "current_turn"
        if self.reasoning.get("context", default) == "current_turn":
            self.blocks = without_old_reasoning(self.blocks)

    def _check_items(self) -> None:
        blocks = self.blocks
        if not any(block.path.startswith("input") for block in blocks):
            raise Rejected("Missing required parameter: 'input'.", code="missing_required_parameter")
        calls, results = ([b.id for b in blocks if b.kind == kind] for kind in ("call", "result"))
        if missing := set(calls) - set(results):
            raise Rejected(f"No tool output found for function call {min(missing)}.", param="input")
        if extra := set(results) - set(calls):
            message = f"No tool call found for function call output with call_id {min(extra)}."
            raise Rejected(message, param="input")
        for block, after in zip(blocks, [*blocks[1:], None], strict=True):
            if block.role == "assistant" and block.marks:
                raise openai.unknown_parameter(f"{block.path}.content[0].{openai.MARKER}")
            if block.kind == "reasoning" and (after is None or after.role != "assistant"):
                message = (
                    f"Item '{block.id}' of type 'reasoning' was provided without its required following item."
                )
                raise Rejected(message, param="input")
            if block.kind == "reasoning" and not block.signature and not self.stores:
                message = (
                    f"Item with id '{block.id}' not found. Items are not persisted when `store` is false."
                )
                raise Rejected(message, 404, param="input")

    def _drop_unbound_reasoning(self) -> None:
        """From gpt-6.2, an edit before a reasoning item drops it without an error."""
        tools = content_key(block for block in self.blocks if block.kind == "definition")
        self.bound = {
            "model_mismatch": short(digest(self.traits.version[0])),
            "end_user_mismatch": short(digest(self.body.get("safety_identifier"))),
            "prefix_mismatch": short(digest(tools, self.prompt.schema, self.effort)),
        }
        self.trail: list[tuple[bytes, bytes]] = [(ROOT, b"")]
        kept = []
        for block in self.blocks:
            if block.kind == "reasoning" and (reason := self._mismatch(block)):
                self.removed.append(
                    {"id": block.id, "type": "reasoning", "action": "removed", "reason": reason}
                )
                continue
            kept.append(block)
            if self.traits.binds_reasoning and block.kind != "reasoning" and block.path.startswith("input"):
                self.trail.append((short(self.trail[-1][0] + block.meaning), block.meaning))
        self.blocks, self.exchange.dropped_reasoning = kept, len(self.removed)

    def _mismatch(self, block: Block) -> str | None:
        if not (block.signature and self.state.check_signatures):
            return None
        fields = verify("openai", block.signature)
        if fields is None:
            message = f"The encrypted content for item {block.id} could not be verified."
            raise Rejected(message, code="invalid_encrypted_content")
        if not self.traits.binds_reasoning:
            return None
        changed = (
            reason for (reason, now), then in zip(self.bound.items(), fields, strict=False) if now != then
        )
        return next(changed, None if self._only_deleted(fields[-1]) else "prefix_mismatch")

    def _only_deleted(self, key: bytes) -> bool:
        """Whether the items so far are the prefix with this key, less any whole items."""
        position = len(self.trail) - 1
        while position and key != self.trail[position][0]:
            if (node := self.state.lineage.get(key)) is None:
                return False
            key, meaning = node
            position -= meaning == self.trail[position][1]
        return True

    def look_up(self) -> Bill:
        body = self.body
        text = body.get("text") or {}
        parts = {
            "prompt_cache_key": body.get("prompt_cache_key"),
            "tools": [body.get("tools") or [], body.get("parallel_tool_calls", True)],
            "text_format": text.get("format"),
            "reasoning_effort": self.effort,
            "verbosity": text.get("verbosity"),
            "service_tier": body.get("service_tier"),
        }
        prefix = self.prefix(self.blocks, parts)
        other = self.options.get("comparison_response_id")
        self.comparison = self.compare(prefix, f"resp_{self.id}", other, model=self.model, **parts)
        return self.cached(prefix)

    def begin(self) -> None:
        super().begin()
        for (before, _), (key, meaning) in zip(self.trail, self.trail[1:], strict=False):
            self.state.lineage.put(key, (before, meaning))
        if self.stores:
            blocks = read_items(self.body.get("input") or []) + read_items(self._output())
            key, weight = digest(self.account, f"resp_{self.id}"), 1 + self.size(blocks)
            self.state.responses.put(key, StoredResponse(self.earlier, blocks), weight)

    def _output(self) -> list[Json]:
        say, items = self.say, list[Json]()
        status = "completed" if self._ending()["status"] == "completed" else "incomplete"
        if say.thinking:
            summary = [{"type": "summary_text", "text": THOUGHT}] if self.reasoning.get("summary") else []
            sealed = sign("openai", *self.bound.values(), self.trail[-1][0])
            items.append(
                {"id": f"rs_{self.id}", "type": "reasoning", "summary": summary, "encrypted_content": sealed}
            )
        if say.text or not (say.calls or status == "incomplete" or self.exchange.ping):
            part: Json = {"type": "output_text", "text": say.text, "annotations": [], "logprobs": []}
            if say.stop == "refusal":
                part = {"type": "refusal", "refusal": say.text or "I can't help with that."}
            phase = {"phase": "commentary" if say.calls else "final_answer"} if self.thinks else {}
            message = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "status": status}
            items.append(message | phase | {"content": [part]})
        for i, call in enumerate(say.calls):
            head: Json = {"id": f"fc_{self.id}{i}", "type": "function_call", "status": status}
            items.append(head | {"call_id": call.id, "name": call.name, "arguments": call.raw})
        return items

    def _ending(self) -> Json:
        stop = self.say.stop
        if stop in (None, "refusal", "completed") or self.limit == 0:
            return {"status": "completed"}
        if stop in FAILURES:
            code = "server_error" if stop == "malformed" else stop
            return {"status": "failed", "error": {"code": code, "message": "The response could not be made."}}
        if stop in ("cancelled", "queued", "in_progress"):
            return {"status": stop}
        return {"status": "incomplete", "incomplete_details": {"reason": INCOMPLETE.get(stop or "", stop)}}

    def _diagnostics(self) -> Json | None:
        changed, size = self.comparison
        if not self.options.get("comparison_response_id"):
            return None
        if changed in ("", "unknown"):
            return {"type": "comparison_response_not_found" if changed else "cache_hit"}
        return {
            "type": "cache_miss",
            "reason": "input_changed" if changed == "rest" else f"{changed}_changed",
            "cache_missed_tokens": max(0, size - self.bill.read),
            "comparison_reusable_tokens": size,
        }

    def reply(self) -> Json:
        body, bill, exchange = self.body, self.bill, self.exchange
        details: Json = {"cached_tokens": bill.read, "cache_write_tokens": bill.written}
        if self.traits.breakpoints:
            tiers = {"ttl_30m_tokens": bill.written - bill.written_long, "ttl_12h_tokens": bill.written_long}
            details["cache_write_tokens_details"] = tiers
        options = {"mode": self.options.get("mode", "implicit"), "ttl": self.options.get("ttl", "30m")}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(exchange.at),
            "model": self.model,
            "error": None,
            "incomplete_details": None,
            **self._ending(),
            "output": self._output(),
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "tool_choice": body.get("tool_choice", "auto"),
            "tools": body.get("tools") or [],
            "store": self.stores,
            "previous_response_id": body.get("previous_response_id"),
            "prompt_cache_key": body.get("prompt_cache_key"),
            "prompt_cache_options": options if self.traits.breakpoints else None,
            "prompt_cache_diagnostics": self._diagnostics(),
            "input_transformations": self.removed,
            "usage": {
                "input_tokens": exchange.input_tokens,
                "input_tokens_details": details,
                "output_tokens": exchange.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.thought_tokens},
                "total_tokens": exchange.input_tokens + exchange.output_tokens,
            },
        }

    def events(self, reply: Json) -> Iterator[Json]:
        unknown = dict.fromkeys(("usage", "error", "incomplete_details", "prompt_cache_diagnostics"))
        self.started: Json = reply | unknown | {"status": "in_progress", "output": []}
        events: list[Json] = [
            {"type": f"response.{name}", "response": self.started} for name in ("created", "in_progress")
        ]
        for index, item in enumerate(reply["output"]):
            events += ({**event, "output_index": index} for event in _item_events(item))
        last = reply["status"] if reply["status"] in ("completed", "failed") else "incomplete"
        events.append({"type": f"response.{last}", "response": reply})
        for self.sequence, event in enumerate(events):
            yield event | {"sequence_number": self.sequence}
            if "delta" in event:
                yield MIDWAY

    def error_event(self, error: Rejected, *, started: bool) -> Json:
        """The SDK raises for neither of these."""
        if not started:
            fields = {"code": error.code, "message": error.message, "param": None}
            return {"type": "error", **fields, "sequence_number": 0}
        failed = self.started | {
            "status": "failed",
            "error": {"code": "server_error", "message": error.message},
        }
        return {"type": "response.failed", "response": failed, "sequence_number": self.sequence}


def _item_events(item: Json) -> Iterator[Json]:
    owner = {"item_id": item["id"]}
    if item["type"] == "reasoning":
        # Only the item that is done has the whole encrypted content.
        partial_item: Json = item | {"summary": [], "encrypted_content": item["encrypted_content"][:16]}
        yield {"type": "response.output_item.added", "item": partial_item}
    elif item["type"] == "function_call":
        yield {
            "type": "response.output_item.added",
            "item": item | {"status": "in_progress", "arguments": ""},
        }
        for piece in pieces(item["arguments"]):
            yield {"type": "response.function_call_arguments.delta", **owner, "delta": piece}
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield {"type": "response.function_call_arguments.done", **owner, **whole}
    else:
        part, owner = item["content"][0], owner | {"content_index": 0}
        kind, field = part["type"], "refusal" if part["type"] == "refusal" else "text"
        yield {"type": "response.output_item.added", "item": item | {"status": "in_progress", "content": []}}
        yield {"type": "response.content_part.added", **owner, "part": part | {field: ""}}
        for piece in pieces(part[field]):
            yield {"type": f"response.{kind}.delta", **owner, "delta": piece, "logprobs": []}
        yield {"type": f"response.{kind}.done", **owner, field: part[field], "logprobs": []}
        yield {"type": "response.content_part.done", **owner, "part": part}
    yield {"type": "response.output_item.done", "item": item}
