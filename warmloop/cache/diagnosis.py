"""Why a call read less than it should have, and what that cost. docs/inspecting.md lists the causes."""

from dataclasses import dataclass
from enum import StrEnum

from warmloop.cache.planner import LONG_SECONDS
from warmloop.records.calls import ModelCall, ModelResult
from warmloop.records.model import Traits
from warmloop.records.plan import Plan
from warmloop.records.run import LastRequest
from warmloop.records.transcript import ref
from warmloop.records.usage import Usage

# For a server that nobody knows. They cache in blocks of 16 to 128 tokens.
UNKNOWN_SLACK = 128
# These ask for a diagnosis, a free ping or a lifetime, and have no say in which entry is read.
_NOT_ROUTING = ("diagnostics", "comparison_response_id", "prewarm", "ttl", "retention")


class Cause(StrEnum):
    FIRST_WRITE = "first_write"
    BELOW_MINIMUM = "below_minimum"
    EXPIRED = "expired"
    PREFIX_CHANGED = "prefix_changed"
    COMPACTION = "compaction"
    HINT_REFUSED = "hint_refused"
    CACHING_OFF = "caching_off"
    NOT_REPORTED = "not_reported"
    VENDOR_MISS = "vendor_miss"

    @property
    def label(self) -> str:
        return self.replace("_", " ")


@dataclass(frozen=True, slots=True)
class Miss:
    cause: Cause
    tokens: int
    usd: float | None
    """What these tokens cost beyond reading them. `None` without a price, or without counts."""
    detail: str = ""


Finding = tuple[Cause, str]


def diagnose(
    plan: Plan, call: ModelCall, result: ModelResult, last: LastRequest | None, started_at: float
) -> Miss | None:
    """Compare a call with the step before it. `None` means that it read what it should have."""
    case = _Case(plan, call, result)
    if result.cache.stored_cache and case.read:
        return None  # A stored cache is read whole, and nothing after it is cached.
    if last is None or not call.prompt.base.count:
        tokens, finding = case.opening()
    else:
        tokens, finding = case.following(last, (started_at - last.touched_at) * plan.limits.clock_speed)
    if finding is None or tokens <= 0:
        return None
    cause, detail = finding
    return Miss(
        cause, tokens, None if cause == Cause.NOT_REPORTED else _usd(tokens, result, plan.traits), detail
    )


def duration(seconds: float) -> str:
    """The two largest units, such as `1h 5m`."""
    hours, rest = divmod(round(seconds), 3_600)
    parts = [(hours, "h"), (rest // 60, "m"), (0 if hours else rest % 60, "s")]
    return " ".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def _usd(tokens: int, result: ModelResult, traits: Traits) -> float | None:
    """Tokens that were not read were written as far as the write goes, and sent plain beyond it."""
    if result.input_price is None:
        return None
    written = min(tokens, result.usage.cache_creation_input_tokens)
    long = min(written, result.usage.cache_creation_long_input_tokens)
    writes = [tier.write for tier in traits.tiers] or [1.0]
    paid = long * writes[-1] + (written - long) * writes[0] + tokens - written
    return round((paid - tokens * traits.read) * result.input_price / 1e6, 10)


def _policy(call: ModelCall) -> object:
    return call.cache and (call.cache.ttl_seconds, bool(call.cache.messages))


class _Case:
    def __init__(self, plan: Plan, call: ModelCall, result: ModelResult) -> None:
        self.plan, self.traits, self.call, self.result = plan, plan.traits, call, result
        self.usage, self.read = result.usage, result.usage.cache_read_input_tokens
        self.slack = plan.traits.slack_tokens or UNKNOWN_SLACK
        self.bills_writes = any(tier.write > 1 for tier in plan.traits.tiers)
        # Where writes are free, the vendor caches history whatever the policy says.
        obeys = self.bills_writes or not plan.traits.unasked_caching
        self.head_only = bool(plan.policy and not plan.policy.cache_history and obeys)
        dropped = (drop.field for drop in result.cache.dropped)
        self.refused = list(dict.fromkeys((*(call.cache.omit if call.cache else ()), *dropped)))
        self.routing = [field for field in self.refused if not field.endswith(_NOT_ROUTING)]

    def opening(self) -> tuple[int, Finding | None]:
        """A first request, or the first since the prompt was replaced. Only estimates say what is new."""
        call, prompt = self.call, self.call.prompt
        cacheable = self._cacheable(self.usage)
        if blocked := self._blocked(cacheable):
            return cacheable, blocked
        if self.head_only and self.read and not self.usage.cache_creation_input_tokens:
            return 0, None
        unread = (
            self.usage.cached_input_tokens if self.usage.cache_creation_input_tokens else cacheable
        ) - self.read
        new = 0 if self.head_only else sum(ref(entry).tokens for entry in prompt.new)
        if call.step > 1 and prompt.unsigned and prompt.base.count:
            return unread - new, (Cause.PREFIX_CHANGED, "a new definition was adopted")
        if call.step > 1 and prompt.unsigned:
            return unread, (Cause.COMPACTION, "a summary replaced the history")
        # Another run has written the prefix. Dense text has twice the tokens of the estimate.
        if self.read and unread <= 2 * new + len(call.tail.encode()) + self.slack:
            return 0, None
        return unread, (Cause.FIRST_WRITE, "the snapshot was not in the cache" if prompt.base.count else "")

    def following(self, last: LastRequest, gap: float) -> tuple[int, Finding | None]:
        expected, slack = self._expected(last)
        short = min(expected, self.usage.input_tokens) - self.read
        if blocked := self._blocked(self._cacheable(self.usage)):
            return short, blocked
        if (
            not last.usage.cached_input_tokens
            and not self.read
            and expected < self.traits.min_cache_tokens + self.slack
        ):
            written = self.usage.cache_creation_input_tokens
            if written or expected < self.traits.min_cache_tokens:
                return written or short, (Cause.FIRST_WRITE, "the prompt has passed the model's minimum")
            return short, self._below_minimum()
        if short <= slack or (self.head_only and self.read and not last.usage.cached_input_tokens):
            return 0, None
        return short, self._why(last, gap)

    def _cacheable(self, usage: Usage) -> int:
        return min(self.plan.prefix_tokens, usage.input_tokens) if self.head_only else usage.input_tokens

    def _expected(self, last: LastRequest) -> tuple[int, int]:
        """What the last request left in the cache, and how far a healthy read may fall short of that."""
        before = last.usage
        if self.call.prompt.base.count < last.call.prompt.base.count + len(last.call.prompt.new):
            return before.cache_read_input_tokens, self.slack  # A summary that leaves out the last step.
        counts_writes = before.cache_creation_input_tokens or self.bills_writes
        if before.cached_input_tokens and (counts_writes or self.head_only or _used_stored(last)):
            return before.cached_input_tokens, self.slack
        # The tail is not sent again. It has a token for every four bytes or so, and at most one a byte.
        tail = 0 if self.head_only else len(last.call.tail.encode())
        return self._cacheable(before) - tail // 4, self.slack + tail

    def _blocked(self, cacheable: int) -> Finding | None:
        """Why a request neither read nor wrote, where that does not depend on the one before."""
        if self.usage.cached_input_tokens:
            return None
        if not self.result.cache_reported:
            return Cause.NOT_REPORTED, "the server gave no cache counts"
        if self.call.cache is None and not self.traits.unasked_caching:
            return Cause.CACHING_OFF, "prompt_cache is None"
        # The size of the system prompt and tools alone is an estimate, and a marker is short of the end.
        minimum = self.traits.min_cache_tokens
        doubt = minimum // 2 if self.head_only else self.slack if self.bills_writes else 0
        if minimum and cacheable < minimum + doubt:
            return self._below_minimum()
        if self.traits.unasked_caching:
            return None
        if self.routing:
            return _refusal(self.routing)
        if not self.result.cache.applied:
            return Cause.CACHING_OFF, "the provider sent no cache field"
        return Cause.VENDOR_MISS, "the cache fields were sent, but nothing was read or written"

    def _below_minimum(self) -> Finding:
        return Cause.BELOW_MINIMUM, f"the model caches from {self.traits.min_cache_tokens:,} tokens"

    def _why(self, last: LastRequest, gap: float) -> Finding:
        call, result = self.call, self.result
        if call.prompt.unsigned > last.call.prompt.unsigned:
            return Cause.PREFIX_CHANGED, "a new definition was adopted"
        if _used_stored(last) and call.outgrown:
            return Cause.FIRST_WRITE, "the history outgrew the stored cache"
        if expired := self._expired(last, gap):
            return expired
        if call.purpose == "summary" and (call.forbid_tools or self.plan.structured):
            return Cause.COMPACTION, "the summary was asked for without tools or output schema"
        if _policy(call) != _policy(last.call) or call.prompt.definition != last.call.prompt.definition:
            return Cause.PREFIX_CHANGED, "new settings were adopted"
        if self.routing:
            return _refusal(self.routing)
        # A vendor that compares whole requests takes a tail that was left out for an edit.
        excused = last.call.tail and result.diagnostic in ("messages_changed", "input_changed")
        said = f"the vendor says {result.diagnostic}" if result.diagnostic and not excused else ""
        if "_changed" in said:
            return Cause.PREFIX_CHANGED, said
        if call.cache is None:
            return Cause.CACHING_OFF, "prompt_cache is None"
        facts = (f"same prefix, {duration(gap)} later", said, result.served_by and f"via {result.served_by}")
        return Cause.VENDOR_MISS, "; ".join(filter(None, facts))

    def _expired(self, last: LastRequest, gap: float) -> Finding | None:
        lifetime, asked = last.lifetime_seconds, last.call.cache and last.call.cache.ttl_seconds
        if gap <= (lifetime or LONG_SECONDS):
            return None
        if (
            self.refused
            and asked
            and (tier := self.traits.tier(asked))
            and (lifetime or 0) < tier.seconds >= gap
        ):
            return _refusal(self.refused)
        since = f" since ping {last.pings}" if last.pings else ""
        limit = f"lifetime {duration(lifetime)}" if lifetime else "the vendor states no lifetime"
        return Cause.EXPIRED, f"a gap of {duration(gap)}{since}; {limit}"


def _used_stored(last: LastRequest) -> bool:
    return bool(last.call.cache and last.call.cache.stored and last.lifetime_seconds)


def _refusal(fields: list[str]) -> Finding:
    return Cause.HINT_REFUSED, f"sent without {', '.join(fields)}"
