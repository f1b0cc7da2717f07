"""Gemini's generateContent, on the Gemini API and on Vertex."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, ClassVar

from warmloop.testing.emulator import models
from warmloop.testing.emulator.caching import Bill, Prefix, automatic
from warmloop.testing.emulator.faults import Rejected
from warmloop.testing.emulator.prompt import Block, Json, Media, Prompt, Role, as_message, dumps, turn_start
from warmloop.testing.emulator.protocol import MIDWAY, Endpoint, Protocol
from warmloop.testing.emulator.script import THOUGHT, pieces
from warmloop.testing.emulator.signatures import sign, verify
from warmloop.testing.emulator.state import Entries, GeminiCache

IMPLICIT_SECONDS = 300
"""The vendor states no lifetime. In the field most hits are gone after a pause of ten minutes."""
GEMINI_4_TAIL = 2050
CORRUPTED = "Corrupted thought signature."
PLACEHOLDER = "skip_thought_signature_validator"
PLACEHOLDERS = (PLACEHOLDER.replace("_", "/"), base64.b64encode(PLACEHOLDER.encode()).decode())
STOPS = {
    "length": "MAX_TOKENS",
    "overflow": "MAX_TOKENS",
    "refusal": "SAFETY",
    "pause": "CONTINUATION",
    "malformed": "MALFORMED_FUNCTION_CALL",
}
STATUSES = {
    400: "INVALID_ARGUMENT",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


@cache
def _snake(name: str) -> str:
    return re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name)


def get(value: Any, *names: str) -> Any:
    """Follow camelCase names through JSON that may spell any of them in snake_case."""
    for name in names:
        value = value.get(name, value.get(_snake(name))) if value else None
    return value


def _block(role: Role, part: Json, path: str) -> Block:
    # The SDK sends a signature back in URL-safe base64.
    signature = (get(part, "thoughtSignature") or "").replace("-", "+").replace("_", "/")
    if call := get(part, "functionCall"):
        arguments = dumps(call.get("args") or {})
        return Block(role, "call", arguments, call.get("id") or "", call["name"], signature, path=path)
    if result := get(part, "functionResponse"):
        response = result["response"]
        failed = response.keys() == {"error"}
        value = next(iter(response.values())) if failed or response.keys() == {"output"} else response
        text = value if isinstance(value, str) else dumps(value)
        media = [item for inner in result.get("parts") or () for item in _media(inner)]
        return Block(
            "tool", "result", text, result.get("id") or "", result["name"], media=media, is_error=failed
        )
    if (media := _media(part)) or part.get("text") is not None:
        text = part.get("text") or ""
        return Block(role, "reasoning" if part.get("thought") else "content", text, "", "", signature, media)
    if not any(value for name, value in part.items() if not name.startswith("thought")):
        raise Rejected(f"* {path}.data: required oneof field 'data' must have one initialized field")
    return Block(role, "content", dumps(part), signature=signature)


def _media(part: Json) -> list[Media]:
    file = get(part, "inlineData") or get(part, "fileData")
    return [Media(get(file, "mimeType") or "", file.get("data") or get(file, "fileUri"))] if file else []


def read_blocks(body: Json) -> list[Block]:
    parts = get(body, "systemInstruction", "parts") or ()
    blocks = [_block("system", part, "system_instruction") for part in parts]
    tools = body.get("tools") or []
    for tool in [tools] if isinstance(tools, dict) else tools:
        specs = get(tool, "functionDeclarations") or [tool]
        blocks += [Block("system", "definition", dumps(spec), name=spec.get("name", "")) for spec in specs]
    for i, content in enumerate(body.get("contents") or ()):
        if not content.get("parts"):
            raise Rejected(f"* contents[{i}].parts: contents.parts must not be empty.")
        role: Role = "assistant" if content.get("role") == "model" else "user"
        blocks += as_message(_block(role, part, f"contents[{i}].parts") for part in content["parts"])
    return blocks


def tool_mode(body: Json) -> str:
    return str(get(body, "toolConfig", "functionCallingConfig", "mode") or "AUTO")


def _said_before(body: Json) -> list[str]:
    """A continuation token holds the texts of the replies that it continues."""
    token = get(body, "continuationToken")
    return list(json.loads(base64.urlsafe_b64decode(token))) if token else []


def read(model: str, cached: list[Block], tools_allowed: bool, body: Json) -> Prompt:
    blocks = cached + read_blocks(body)
    blocks += [Block("assistant", "content", text, opens=True) for text in _said_before(body)]
    config = get(body, "generationConfig")
    schema = get(config, "responseJsonSchema") or get(config, "responseSchema")
    return Prompt(model, blocks, schema, tools_allowed and tool_mode(body) != "NONE")


def check_calls_are_signed(blocks: Sequence[Block]) -> None:
    """In the current turn, the first call of each step is signed. OpenRouter sends that as reasoning."""
    signed = False
    for block in blocks[turn_start(blocks) :]:
        signed = (signed and not block.opens) or (block.kind != "content" and bool(block.signature))
        if block.kind == "call" and not signed:
            raise Rejected("Function call is missing a thought_signature in functionCall parts.")


def _check_pairs(blocks: Sequence[Block]) -> None:
    """The content after N calls holds their N responses."""
    starts = [i for i, block in enumerate(blocks) if block.opens]
    contents = [blocks[start:end] for start, end in pairwise([*starts, len(blocks)])]
    for before, after in pairwise([(), *contents, ()]):
        calls = sorted(block.name for block in before if block.kind == "call")
        if calls != sorted(block.name for block in after if block.kind == "result"):
            raise Rejected(
                "Please ensure that the number of function response parts is equal to "
                "the number of function call parts of the function call turn."
            )


def implicit(entries: Entries, prefix: Prefix, at: float, traits: models.Gemini) -> Bill:
    bill = automatic(entries, prefix, at, ttl=IMPLICIT_SECONDS, grain=1, minimum=traits.implicit_minimum)
    # Gemini 4 reuses the end of the last request only if enough has been added since.
    if bill.read and traits.version >= (4, 0) and prefix.ends[-1] - bill.read < GEMINI_4_TAIL:
        bill.read -= GEMINI_4_TAIL
    return bill


class Google(Endpoint):
    errors: ClassVar = {
        "overloaded": ("The model is overloaded. Please try again later.", 503, None),
        "server_error": ("An internal error has occurred.", 500, None),
        "rate_limit": ("You exceeded your current quota, please check your plan.", 429, "PerMinute"),
        "quota": ("You exceeded your current quota, please check your plan.", 429, "PerDay"),
        "bad_key": ("API key not valid. Please pass a valid API key.", 400, "API_KEY_INVALID"),
        "unknown_model": ("models/{model} is not found for API version v1beta.", 404, None),
        "overflow": (
            "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window}).",
            400,
            None,
        ),
    }

    @property
    def vertex(self) -> bool:
        return (
            bool(self.route["project"] or self.route.get("publisher")) or self.route["version"] == "v1beta1"
        )

    @property
    def serves_caches(self) -> bool:
        return self.vertex or self.route["version"] != "v1"

    def own_caches(self) -> list[GeminiCache]:
        """The account's live caches, newest first."""
        account = self.account
        return [cache for cache in reversed(self.state.caches) if cache.account == account and cache.live]

    def find_cache(self, name: str) -> GeminiCache | None:
        wanted = "/" + name.rpartition("/")[2]
        return next((cache for cache in self.own_caches() if cache.name.endswith(wanted)), None)

    def cache_is_lost(self) -> Rejected:
        return Rejected("CachedContent not found (or permission denied)", 403)

    def unsupported(self, field: str, path: str) -> Rejected:
        return Rejected(f'Invalid JSON payload received. Unknown name "{field}": Cannot find field.')

    def error_headers(self, error: Rejected) -> dict[str, str]:
        """The delay is in the body alone."""
        return {}

    def error_body(self, error: Rejected) -> Json:
        details: dict[str, Json] = {}
        if error.status == 429:
            details["QuotaFailure"] = {
                "violations": [{"quotaId": f"GenerateRequests{error.code}PerProjectPerModel"}]
            }
        elif error.code:
            details["ErrorInfo"] = {"reason": error.code, "domain": "googleapis.com"}
        if error.retry_after is not None:
            details["RetryInfo"] = {"retryDelay": f"{error.retry_after:g}s"}
        listed = [
            {"@type": f"type.googleapis.com/google.rpc.{name}", **value} for name, value in details.items()
        ]
        inner = {"code": error.status, "message": error.message, "status": STATUSES[error.status]}
        return {"error": inner | ({"details": listed} if listed else {})}


class GenerateContent(Google, Protocol):
    thinks = True

    def reader(self) -> Callable[[Json], Prompt]:
        self.traits = models.gemini(self.model, vertex=self.vertex)
        self.issuer = "vertex" if self.vertex else "gemini"
        self.window, self.stream = self.traits.window, self.route["verb"].startswith("stream")
        self.limit = get(self.body, "generationConfig", "maxOutputTokens")
        self.thinking = get(self.body, "generationConfig", "thinkingConfig")
        self.exchange.ping = self.limit == 1
        self.named = get(self.body, "cachedContent")
        self.cache = cache = self.find_cache(self.named) if self.named else None
        return partial(read, self.model, cache.blocks if cache else [], not cache or cache.tools_allowed)

    def check(self) -> None:
        if self.named:
            self._check_cache()
        contents = self.body.get("contents")
        if not contents:
            raise Rejected("* GenerateContentRequest.contents: contents is not specified")
        if contents[-1].get("role") == "model" and self.traits.version >= (3, 6):
            raise Rejected("Requests ending with a model turn are not supported.")
        _check_pairs(self.blocks)
        if not self.state.check_signatures:
            return
        for block in self.blocks:
            if block.signature not in ("", *PLACEHOLDERS) and verify(self.issuer, block.signature) is None:
                raise Rejected(CORRUPTED)
        if self.traits.version >= (3, 0):
            check_calls_are_signed(self.blocks)

    def _check_cache(self) -> None:
        if not self.serves_caches:
            raise self.unsupported("cachedContent", "")
        if any(get(self.body, name) for name in ("systemInstruction", "tools", "toolConfig")):
            raise Rejected(
                "CachedContent can not be used with GenerateContent request setting "
                "system_instruction, tools or tool_config."
            )
        if self.cache is None:
            raise self.cache_is_lost()
        if self.cache.model != self.model:
            raise Rejected(
                f"Model used by GenerateContent request (models/{self.model}) and "
                f"CachedContent (models/{self.cache.model}) has to be the same."
            )

    def look_up(self) -> Bill:
        """A request that uses an explicit cache gets no implicit caching."""
        if self.cache:
            return Bill(read=min(self.cache.tokens, self.exchange.input_tokens))
        prefix = self.prefix(self.blocks, tool_mode(self.body), get(self.thinking, "thinkingLevel"))
        bill = implicit(self.state.entries, prefix, self.exchange.at, self.traits)
        return Bill(bill.read) if get(self.body, "cacheControl", "mode") == "OFF" else bill

    def _candidate(self) -> Json:
        say = self.say
        stop = STOPS.get(say.stop, say.stop) if say.stop else "STOP"
        if stop == STOPS["malformed"] or any(call.parsed is None for call in say.calls):
            return {
                "content": {},
                "finishReason": STOPS["malformed"],
                "finishMessage": "Malformed function call",
            }
        parts: list[Json] = [{"text": say.text}] if say.text or (stop == "STOP" and not say.calls) else []
        for call in say.calls:
            named = {"id": call.id} if call.id and not self.vertex else {}
            parts.append({"functionCall": {**named, "name": call.name, "args": call.parsed}})
        if say.calls or (parts and say.thinking):
            parts[-len(say.calls)]["thoughtSignature"] = sign(self.issuer, self.seed)
        if say.thinking and get(self.thinking, "includeThoughts"):
            parts.insert(0, {"text": THOUGHT, "thought": True})
        candidate: Json = {
            "content": {"role": "model", "parts": parts} if parts else {},
            "finishReason": stop,
        }
        if stop == STOPS["pause"]:
            said = dumps([*_said_before(self.body), say.text])
            candidate["continuationToken"] = base64.b64encode(said.encode()).decode()
        return candidate

    def reply(self) -> Json:
        exchange = self.exchange
        counts = {
            "promptTokenCount": exchange.input_tokens,
            "cachedContentTokenCount": exchange.read,
            "candidatesTokenCount": exchange.output_tokens - self.thought_tokens,
            "thoughtsTokenCount": self.thought_tokens,
            "totalTokenCount": exchange.input_tokens + exchange.output_tokens,
        }
        return {
            "candidates": [self._candidate() | {"index": 0}],
            "usageMetadata": {name: count for name, count in counts.items() if count},
            "modelVersion": self.model,
            "responseId": self.id,
        }

    def events(self, reply: Json) -> Iterator[Json]:
        """Only the last chunk has the whole usage. It also carries a text's signature, on an empty part."""
        candidate, tokens = reply["candidates"][0], self.exchange.input_tokens
        early = reply | {"usageMetadata": {"promptTokenCount": tokens, "totalTokenCount": tokens}}
        last: Json = {"text": ""}
        for part in candidate["content"].get("parts", ()):
            plain = "text" in part and "thought" not in part
            last = part | {"text": ""} if plain else last
            for piece in [{"text": text} for text in pieces(part["text"])] if plain else [part]:
                yield early | {"candidates": [{"content": {"role": "model", "parts": [piece]}, "index": 0}]}
                if "thought" not in part:
                    yield MIDWAY
        content = candidate["content"] and {"role": "model", "parts": [last]}
        yield reply | {"candidates": [candidate | {"content": content}]}
