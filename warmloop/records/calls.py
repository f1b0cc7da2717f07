"""The inputs and results of activities."""

from typing import Any, Literal

from warmloop.records.base import Record, Stored
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Message, ToolCall
from warmloop.records.plan import Budget
from warmloop.records.transcript import Cursor, Entry, Ref
from warmloop.records.usage import Usage

Stop = Literal["end", "tool_use", "pause", "length", "refusal", "overflow"]


class ModelCall(Stored):
    cache: PromptCacheHint | None
    step: int
    agent: str
    prompt: Cursor
    session: str
    purpose: Literal["step", "summary", "ping"] = "step"
    tail: str = ""
    max_output_tokens: int | None = None
    """Set when a reply that was cut is asked for again with more room."""
    forbid_tools: bool = False
    voids: int = 0
    """The step whose text is thrown away, as this call asks for it again."""
    publish_text: bool = False
    outgrown: bool = False
    """The run has just stopped using its stored cache."""
    allowance: Budget = Budget()
    """What is left of the budget, which failed attempts also draw on."""
    retry_for: float = 0
    """For a ping, how long after it was scheduled it may still be sent."""
    clock_speed: float = 1


class Dropped(Record):
    field: str
    reason: str
    lasting: bool = True
    """Later requests of this run leave the field out too."""


class HintFate(Record):
    applied: tuple[str, ...] = ()
    """The cache fields that were sent."""
    dropped: tuple[Dropped, ...] = ()
    lifetime_seconds: int | None = None
    stored_cache: str = ""


class ModelResult(Stored):
    stop: Stop
    usage: Usage
    cache: HintFate
    message: Message
    whole: Ref | None = None
    """Set when the message was too large for a payload. `message` then lacks the vendor's own blocks."""
    started_at: float
    """When the attempt that succeeded was sent, in seconds since the epoch."""
    input_price: float | None = None
    """Dollars per million plain input tokens."""
    overhead: Usage | None = None
    """What failed attempts are known to have used, and cache storage."""
    cache_reported: bool = True
    detail: str = ""
    diagnostic: str = ""
    served_by: str = ""
    invalid: str = ""
    """Why the answer does not fit the output type."""

    def started_within(self, scheduled_at: float, finished_at: float) -> float:
        """The worker's clock may be off, and the server's brackets it."""
        return min(max(self.started_at, scheduled_at), finished_at)

    @property
    def billed(self) -> Usage:
        return self.usage if self.overhead is None else self.usage + self.overhead


class Attempts(Stored):
    """What earlier attempts at a model call leave for the next. It travels in heartbeats and failures."""

    used: Usage = Usage()
    dropped: tuple[Dropped, ...] = ()
    failing_since: float | None = None
    billed_failures: int = 0


class TextBatch(Stored):
    step: int
    attempt: int
    text: str


class RunContext(Stored):
    """What a context function is told about the run."""

    agent: str
    step: int
    metadata: dict[str, Any] = {}  # noqa: RUF012


class ToolInvocation(RunContext):
    call: ToolCall
    key: str
    timeout: float
    max_text: int
    room: int
    """Bytes that the result may add to the transcript."""
    inline_room: int | None = None
    approved: bool = False


class Recorded(Stored):
    """A message that an activity made. It is a reference when the message travelled as a parcel."""

    entry: Entry | None = None


class ImportPage(Stored):
    run_id: str
    prompt: Cursor
    loose: tuple[Ref, ...]
    index: int


class RunRef(Stored):
    workflow_id: str
    run_id: str
