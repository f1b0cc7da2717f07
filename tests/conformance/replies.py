"""Serves each recorded reply to the real provider, and compares its reading with the check's own."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field

from tests.conformance import expected
from tests.conformance.expected import Outcome
from tests.providers.canned import CLASSES, Answer, Canned
from warmloop.providers.base import Request
from warmloop.providers.errors import ProviderError
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Message
from warmloop.records.model import Settings

MAX_SKIPPED = 0.03
PROTOCOLS = {
    r"/messages$": "messages",
    r"/responses$": "responses",
    r"/chat/completions$": "chat",
    r":(streamG|g)enerateContent$": "gemini",
    r"/cachedContents(/[^/]+)?$": "caches",
}
HINT = PromptCacheHint(prefix_key="0" * 64, breakpoints=("system", "message:0"), ttl_seconds=None)


class Skipped(Exception):
    """The exchange is outside the product."""


@dataclass
class Tally:
    counts: dict = field(default_factory=lambda: defaultdict(Counter))
    skips: Counter = field(default_factory=Counter)
    mismatches: list = field(default_factory=list)

    @property
    def total(self):
        return sum(counts.total() for counts in self.counts.values())

    @property
    def passed(self):
        return not self.mismatches and self.skips.total() < MAX_SKIPPED * self.total

    def __str__(self):
        lines = [f"MISMATCH {mismatch}" for mismatch in self.mismatches]
        lines.append(f"{'vendor':<12}{'agree':>8}{'differ':>8}{'skipped':>8}")
        for vendor, counts in sorted(self.counts.items()):
            lines.append(f"{vendor:<12}{counts['agree']:>8}{counts['differ']:>8}{counts['skipped']:>8}")
        lines += [f"skipped {count}: {reason}" for reason, count in self.skips.most_common()]
        share = self.skips.total() / max(self.total, 1)
        skipped = f"{share:.1%} skipped (limit {MAX_SKIPPED:.0%})"
        lines.append(f"{self.total} replies, {len(self.mismatches)} differ, {skipped}")
        return "\n".join(lines)


async def check(recordings):
    tally = Tally()
    async with Canned() as server:
        providers = {name: server.provider(name) for name in CLASSES}
        for recording in recordings:
            counts = tally.counts[recording["vendor"]]
            for number, exchange in enumerate(recording["exchanges"]):
                try:
                    differences = await _compare(server, providers, recording["vendor"], exchange)
                except Skipped as reason:
                    counts["skipped"] += 1
                    tally.skips[str(reason)] += 1
                    continue
                except Exception as error:
                    differences = [f"raised {error!r}"]
                counts["differ" if differences else "agree"] += 1
                tally.mismatches += [f"{recording['source']} #{number}: {'; '.join(differences)}"] * bool(
                    differences
                )
    return tally


async def _compare(server, providers, vendor, exchange):
    path = exchange["path"].partition("?")[0]
    protocol = next((name for pattern, name in PROTOCOLS.items() if re.search(pattern, path)), None)
    if protocol is None:
        raise Skipped(f"an endpoint that no provider calls ({exchange['method']} {path})")
    if exchange["method"] == "GET" and (exchange["status"] < 300 or protocol == "caches"):
        raise Skipped("a GET of a stored object or a socket, which no provider sends")
    answer = Answer(exchange["body"], exchange["status"], exchange["content_type"])
    if protocol == "caches":
        got, wanted = await _cache_call(server, providers["gemini"], exchange, answer)
    else:
        name = {
            "messages": "anthropic",
            "responses": "azure" if vendor == "azure" else "openai",
            "chat": "openrouter" if vendor == "openrouter" else "openai-compatible",
        }.get(protocol, protocol)
        server.play(answer)
        got = await _model_call(providers[name], exchange)
        wanted = expected.read(protocol, exchange, server.sent[0].body.decode())
    ours, theirs = asdict(got), asdict(wanted)
    return [
        f"{key} is {ours[key]!r:.200}, not {theirs[key]!r:.200}" for key in ours if ours[key] != theirs[key]
    ]


def _request(provider, stored=""):
    settings = Settings(
        provider=provider.name, model=provider.default_model or "model", max_output_tokens=10**6
    )
    question = Message(role="user", content=("A question.",))
    return Request(settings=settings, system="A system prompt.", messages=[question], stored_cache=stored)


async def _model_call(provider, exchange):
    request = _request(
        provider, "cachedContents/x" if '"cachedContent"' in (exchange["request"] or "") else ""
    )
    try:
        if expected.is_stream(exchange):
            *_, reply = [event async for event in provider.stream(request, cache=HINT)]
        else:
            reply = await provider.create(request, cache=HINT)
    except ProviderError as error:
        return Outcome(type(error).__name__)
    usage = reply.usage
    counts = (
        usage.input_tokens,
        usage.cache_read_input_tokens,
        usage.cache_creation_input_tokens,
        usage.cache_creation_long_input_tokens,
        usage.output_tokens,
        usage.reasoning_tokens,
    )
    calls = [(call.id, call.name, expected.arguments(call.arguments)) for call in reply.message.tool_calls]
    return Outcome(None, reply.stop, reply.message.text, calls, counts, usage.cost_usd)


async def _cache_call(server, provider, exchange, answer):
    """A create gives a name and a size. A cache that is gone is an error to extend, and none to delete."""
    method, status = exchange["method"], exchange["status"]
    error = expected.error_class(status, exchange["body"], '"cachedContent"') if status >= 300 else None
    got, wanted = Outcome(), Outcome(error)
    try:
        if method == "POST":
            server.play({}, answer)
            if error is None:
                body = json.loads(exchange["body"])
                wanted = Outcome(text=body["name"], usage=(body["usageMetadata"]["totalTokenCount"],))
            elif error != "TransientError" and status != 401 and "API_KEY" not in exchange["body"]:
                wanted = Outcome("CacheRefused")
            stored = await provider.store_prefix(_request(provider), "label", 300)
            got = Outcome(text=stored.name, usage=(stored.tokens,))
        elif method == "PATCH":
            server.play(answer)
            await provider.extend_prefix("cachedContents/x", 300)
        else:
            server.play(answer)
            wanted = Outcome(None if error == "CacheLost" else error)
            await provider.delete_prefix("cachedContents/x")
    except ProviderError as raised:
        got = Outcome(type(raised).__name__)
    return got, wanted
