"""What Responses and Chat Completions have in common: OpenAI's cache fields and usage."""

from warmloop.providers.base import Request
from warmloop.providers.models import RETAINED, Model
from warmloop.providers.reading import Reader, dig
from warmloop.providers.remote import Fields
from warmloop.providers.wire import Json
from warmloop.records.base import digest
from warmloop.records.hint import PromptCacheHint
from warmloop.records.usage import Usage

MIN_OUTPUT_TOKENS = 16
OPTIONS = "prompt_cache_options"
_MAX_KEY_CHARS = 64


def cache_fields(request: Request, hint: PromptCacheHint | None, model: Model, fields: Fields) -> Json:
    """The top-level fields that both protocols take."""
    head: Json = {}
    if hint is None or model.caching not in ("key", "retention", "breakpoint"):
        return head
    if fields.take("prompt_cache_key"):
        head["prompt_cache_key"] = _key(request, hint)
    wants_retention = model.caching == "retention" and (hint.ttl_seconds or 0) >= RETAINED.seconds
    if wants_retention and fields.take("prompt_cache_retention"):
        head["prompt_cache_retention"] = "24h"
        fields.long = True
    # The default mode writes at the last message, which is billed. Explicit mode writes at markers only.
    if model.caching == "breakpoint" and not hint.messages and fields.take(OPTIONS):
        head[OPTIONS] = {"mode": "explicit"}
    return head


def system_breakpoint(hint: PromptCacheHint | None, model: Model, fields: Fields) -> Json:
    """Without it, runs that share a system prompt but open with different questions share nothing."""
    wanted = hint and "system" in hint.breakpoints and model.caching == "breakpoint"
    name = "prompt_cache_breakpoint"
    return {name: {"mode": "explicit"}} if wanted and fields.take(name) else {}


def _key(request: Request, hint: PromptCacheHint) -> str:
    shards = request.settings.key_shards
    suffix = f"-{int(digest(request.session), 16) % shards}" if shards > 1 else ""
    return hint.prefix_key[: _MAX_KEY_CHARS - len(suffix)] + suffix


class GptReader(Reader):
    """The two protocols name the same counts differently."""

    _input: str
    _output: str

    def _reads(self) -> object:
        stated = dig(self.counts, f"{self._input}_details", "cached_tokens")
        return self.counts.get("prompt_cache_hit_tokens") if stated is None else stated

    def usage(self) -> Usage:
        counts = self.counts
        details = counts.get(f"{self._input}_details")
        cost = counts.get("cost")
        upstream = dig(counts, "cost_details", "upstream_inference_cost")
        # With the user's own upstream key, OpenRouter's `cost` is only its fee.
        if counts.get("is_byok") and isinstance(cost, int | float):
            cost = cost + upstream if isinstance(upstream, int | float) else None
        return self._usage(
            counts.get(self._input),
            self._reads(),
            dig(details, "cache_write_tokens") or dig(details, "created_cache_tokens"),
            dig(details, "cache_write_tokens_details", "ttl_12h_tokens"),
            counts.get(self._output),
            dig(counts, f"{self._output}_details", "reasoning_tokens"),
            cost,
        )
