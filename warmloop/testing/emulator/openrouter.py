"""OpenRouter: Chat Completions in front of two upstreams for each model, each with a cache of its own."""

from typing import ClassVar

from warmloop.testing.emulator import anthropic, claude, gemini, models, openai
from warmloop.testing.emulator.caching import Bill, Prefix, at_points, automatic, live_entries
from warmloop.testing.emulator.chat import Chat, Marks
from warmloop.testing.emulator.faults import Rejected
from warmloop.testing.emulator.prompt import Json, digest, dumps
from warmloop.testing.emulator.script import THOUGHT, pieces
from warmloop.testing.emulator.signatures import sign, verify

UPSTREAMS = {
    "anthropic": ("Anthropic", "Amazon Bedrock"),
    "openai": ("OpenAI", "Azure"),
    "google": ("Google AI Studio", "Google"),
}
OTHER_UPSTREAMS = ("DeepInfra", "Together")
STICKY_SECONDS = 600
SHORT = claude.LIFETIMES["5m"]
PRICES = {"input": 2.0, "read": 0.2, "write": 2.5, "long": 4.0, "output": 10.0}
"""Dollars per million tokens. They are made up, and the same for every model."""
NESTED = "upstream"


def _claude_marks(part: Json) -> list[str]:
    """A marker in the other vendor's style is converted, and loses its lifetime."""
    return claude.marks_of(part) or ["5m" for _ in openai.marks_of(part)]


def _openai_marks(part: Json) -> list[str]:
    return openai.marks_of(part) or ["" for _ in claude.marks_of(part)]


class OpenRouter(Chat):
    errors: ClassVar = {
        "overloaded": ("Overloaded", 502, NESTED),
        "server_error": ("Internal Server Error", 500, None),
        "rate_limit": ("{model} is temporarily rate-limited upstream. Please retry shortly.", 429, NESTED),
        "quota": ("Insufficient credits. Add more in your settings.", 402, None),
        "bad_key": ("User not found.", 401, None),
        "unknown_model": ("{model} is not a valid model ID", 400, None),
        "overflow": (
            "This endpoint's maximum context length is {window} tokens. "
            "However, you requested about {tokens} tokens.",
            400,
            None,
        ),
    }
    maker = ""

    def marker_style(self) -> Marks:
        self.maker = self.model.partition("/")[0]
        asked = bool(self.body.get("reasoning") or self.effort) and self.effort != "none"
        if self.maker == "openai":
            return _openai_marks
        self.window, self.thinks = 1_000_000, asked or self.maker == "google"
        if self.maker == "anthropic":
            traits = models.claude(self.model)
            self.window, self.thinks = traits.window, asked or traits.thinks_by_default
        return _claude_marks

    def check(self) -> None:
        self.check_messages()
        if len(self.body.get("session_id") or "") > 256:
            raise Rejected("session_id: Too big: expected string to have <=256 characters")
        if "comparison_response_id" in self.options:
            raise openai.unknown_parameter("prompt_cache_options.comparison_response_id")
        try:
            self._check_upstream()
        except Rejected as error:
            raise Rejected(error.message, code=NESTED) from None

    def _check_upstream(self) -> None:
        signed = self.state.check_signatures
        if self.maker in ("anthropic", "qwen"):
            for ttl in claude.marks_of(self.body):
                claude.mark_tail(self.blocks, ttl)
            claude.check_markers(self.blocks)
        if self.maker == "anthropic" and signed:
            claude.check_thinking(self.blocks, bound=models.claude(self.model).binds_thinking)
        elif signed and any(b.signature and verify(self.maker, b.signature) is None for b in self.blocks):
            raise Rejected(gemini.CORRUPTED if self.maker == "google" else "invalid_encrypted_content")
        if self.maker == "google" and signed and models.gemini(self.model).version >= (3, 0):
            gemini.check_calls_are_signed(self.blocks)

    def look_up(self) -> Bill:
        """A conversation stays on its upstream for ten idle minutes. Others take the upstreams in turn."""
        body, routes, at = self.body, self.state.routes, self.exchange.at
        session = body.get("session_id") or self.exchange.headers.get("x-session-id")
        opening = next((block.identity for block in self.blocks if block.role == "user"), b"")
        named = session or body.get("prompt_cache_key") or (self.prompt.system, opening)
        anyone, own = digest(self.account, self.model), digest(self.account, self.model, named)
        pinned = (body.get("provider") or {}).get("order")
        mine = routes.get(own)
        sticks = mine is not None and at - mine[1] < STICKY_SECONDS
        last = (mine or routes.get(anyone) or (1, at))[0]
        turn = last if sticks else 1 - last
        self.exchange.upstream = pinned[0] if pinned else UPSTREAMS.get(self.maker, OTHER_UPSTREAMS)[turn]
        bill = self._upstream_bill()
        if not pinned:
            routes.put(anyone, (turn, at))
            # Without a session, only a hit makes a conversation stick.
            routes.put(own, (turn, at if session or sticks or bill.read else 0))
        return bill

    def _upstream_bill(self) -> Bill:
        entries, at, upstream = self.state.entries, self.exchange.at, self.exchange.upstream
        if self.maker == "openai":
            return self.cached(self.prefix(self.blocks, upstream, self.cache_scope()))
        if self.maker in ("anthropic", "qwen"):
            settings = [self.effort, self.body.get("tool_choice") or "auto", self.prompt.schema]
            prefix = self.prefix(claude.with_settings(self.blocks, None, *settings), upstream)
            minimum = models.claude(self.model).minimum if self.maker == "anthropic" else 1024
            return claude.look_up(entries, prefix, at, minimum, merge_runs=upstream == "Anthropic")
        prefix = self.prefix(self.blocks, upstream)
        if self.maker != "google":
            return automatic(entries, prefix, at, ttl=STICKY_SECONDS, grain=64)
        traits = models.gemini(self.model)
        return self._gemini_marker(prefix, traits) or gemini.implicit(entries, prefix, at, traits)

    def _gemini_marker(self, prefix: Prefix, traits: models.Gemini) -> Bill | None:
        """The last marker makes a cache that is never renewed. Its first call counts it as read too."""
        last = max((i for i, b in enumerate(prefix.blocks) if b.marks and b.kind != "result"), default=-1)
        if traits.explicit_minimum is None or prefix.size(last) < traits.explicit_minimum:
            return None
        prefix, at = self.prefix(prefix.blocks, self.exchange.upstream, "explicit"), self.exchange.at
        bill = at_points(
            prefix, {last: SHORT}, live_entries(self.state.entries, prefix, [last], at), SHORT, at
        )
        bill.read = prefix.size(last)
        return bill

    def reasoning(self) -> tuple[Json, list[Json]]:
        if not (self.say.thinking or (self.maker == "google" and self.say.calls)):
            return {}, []
        if self.maker in ("google", "openai"):
            style = "google-gemini-v1" if self.maker == "google" else "openai-responses-v1"
            sealed = {
                "type": "reasoning.encrypted",
                "data": sign(self.maker, self.seed),
                "id": f"rs_{self.id}",
            }
            fields: Json = {"reasoning_details": [sealed | {"format": style, "index": 0}]}
            return fields, [fields]
        head: Json = {"type": "reasoning.text", "format": "unknown", "index": 0}
        signature = {}
        if self.maker == "anthropic":
            head["format"] = "anthropic-claude-v1"
            signature = {"signature": claude.sign_thinking(self.blocks, THOUGHT)}
        deltas: list[Json] = [
            {"reasoning": p, "reasoning_details": [head | {"text": p}]} for p in pieces(THOUGHT)
        ]
        deltas += [{"reasoning_details": [head | signature]}] if signature else []
        return {"reasoning": THOUGHT, "reasoning_details": [head | {"text": THOUGHT} | signature]}, deltas

    def usage(self) -> Json:
        exchange = self.exchange
        tokens = {
            "input": max(0, exchange.input_tokens - exchange.read - exchange.written),
            "read": exchange.read,
            "write": exchange.written - exchange.written_long,
            "long": exchange.written_long,
            "output": exchange.output_tokens,
        }
        exchange.cost = cost = round(sum(PRICES[name] * count for name, count in tokens.items()) / 1e6, 9)
        return super().usage() | {
            "cost": cost,
            "is_byok": False,
            "cost_details": {"upstream_inference_cost": cost},
        }

    def reply(self) -> Json:
        return super().reply() | {"id": f"gen-{self.id}", "provider": self.exchange.upstream}

    def streams_usage(self) -> bool:
        return True

    def unsupported(self, field: str, path: str) -> Rejected:
        return Rejected(f"{path}: Extra inputs are not permitted", code=NESTED)

    def error_body(self, error: Rejected) -> Json:
        if error.code != NESTED:
            return {"error": {"code": error.status, "message": error.message}}
        raw = error.message
        if self.maker == "anthropic":
            raw = dumps(anthropic.error_body(Rejected(raw, error.status)))
        metadata = {"provider_name": UPSTREAMS.get(self.maker, OTHER_UPSTREAMS)[0], "raw": raw}
        return {"error": {"code": error.status, "message": "Provider returned error", "metadata": metadata}}

    def error_event(self, error: Rejected, *, started: bool) -> Json:
        choice = {"index": 0, "delta": {"content": ""}, "finish_reason": "error"}
        return {"object": "chat.completion.chunk", "choices": [choice], **self.error_body(error)}
