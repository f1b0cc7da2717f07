"""What clients send to a run and get back, and the state that a run carries."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field
from pydantic_core import to_json

from warmloop.records.base import Record, Stored
from warmloop.records.calls import ModelCall
from warmloop.records.messages import Media, Message, ToolCall, tool_message
from warmloop.records.pauses import Pauses, Wait
from warmloop.records.plan import Budget, Plan
from warmloop.records.transcript import Cursor, Entry, Ref, shrink
from warmloop.records.usage import Usage

MAX_PROMPT_BYTES = 16_000_000
MAX_METADATA_BYTES = 8_000

StopReason = Literal[
    "completed", "max_steps", "budget", "max_tokens", "refusal", "invalid_output", "too_large", "cancelled"
]
Verdict = Literal["approved", "denied", "timed out", "cancelled"]


def _small(metadata: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(metadata)) > MAX_METADATA_BYTES:
        raise ValueError(f"it is over {MAX_METADATA_BYTES:,} bytes, and goes with every tool call")
    return metadata


def _said_something(prompt: Any) -> Any:
    parts = prompt if isinstance(prompt, tuple) else (prompt,)
    if all(isinstance(part, str) and not part.strip() for part in parts):
        raise ValueError("it is empty")
    return prompt


Prompt = Annotated[str | tuple[str | Media, ...] | Ref, AfterValidator(_said_something)]


class RunResult(Stored):
    output: Any
    """The answer: text, or the output type. It is `None` unless `stop_reason` is `completed`."""
    stop_reason: StopReason
    detail: str = ""
    partial_output: str = ""
    """The text of a last reply that is no answer."""
    usage: Usage
    """With sub-agents, pings, summaries and failed attempts. In a conversation, since the turn before."""
    steps: int
    id: str


class Ask(Stored):
    """What a client in any language sends."""

    model_config = ConfigDict(extra="forbid")

    prompt: Prompt | None = None
    metadata: Annotated[dict[str, Any], AfterValidator(_small)] = {}  # noqa: RUF012
    stream_text: bool = False

    def turn(self, id: str) -> "Turn | None":
        entry = self.entry()
        if entry is None:
            return None
        return Turn(id=id, prompt=shrink(entry), metadata=self.metadata, stream_text=self.stream_text)

    def entry(self) -> Entry | None:
        if self.prompt is None or isinstance(self.prompt, Ref):
            return self.prompt
        return Message(role="user", content=(self.prompt,) if isinstance(self.prompt, str) else self.prompt)


class TurnRequest(Ask):
    prompt: Prompt
    id: Annotated[str, Field(max_length=200)] = ""


class Decision(Stored):
    model_config = ConfigDict(extra="forbid")

    call_id: Annotated[str, Field(max_length=500)]
    reason: Annotated[str, Field(max_length=2_000)] = ""
    arguments: Any = None
    """When given, the decision holds for these arguments only, and may come before the call."""


class PendingApproval(Record):
    run_id: str
    call_id: str
    tool: str
    arguments: str
    expires_at: float


class Approvals(Stored):
    agent: str = ""
    step: int = 0
    pending: tuple[PendingApproval, ...] = ()


class Caller(Record):
    """The tool call that a sub-agent answers."""

    call_id: str
    name: str
    max_text: int

    def message(self, result: RunResult) -> Message:
        done = result.stop_reason == "completed"
        answer = result.output if isinstance(result.output, str) else to_json(result.output).decode()
        text = answer if done else f"The agent stopped without an answer: {result.detail}"
        return tool_message(self.call_id, self.name, [text], is_error=not done, max_text=self.max_text)


class _Mutable(Record):
    model_config = ConfigDict(frozen=False)


class Turn(_Mutable):
    id: str
    prompt: Entry
    metadata: dict[str, Any] = {}  # noqa: RUF012
    stream_text: bool = False
    begun: bool = False
    failed: bool = False
    """In a conversation, it then waits for a resume or for another turn."""
    steps: int = 0
    repairs: int = 0
    voided: int = 0
    """The step whose reply is to be asked for again."""


class OpenCall(_Mutable):
    call: ToolCall
    result: Entry | None = None
    approval_id: str = ""
    expires_at: float = 0
    reason: str = ""
    child_run: str = ""
    """The run of a sub-agent that failed, which a resume goes on from."""

    def error(self, text: str) -> Message:
        return tool_message(self.call.id, self.call.name, [text], is_error=True, max_text=4_000)


class LastRequest(_Mutable):
    call: ModelCall
    usage: Usage
    lifetime_seconds: int | None
    started_at: float
    touched_at: float
    """The start of this request or of its latest ping."""
    pings: int = 0
    wait: Wait | None = None


class State(_Mutable):
    """All that a run needs to go on. It names the transcript and does not hold it."""

    plan: Plan
    cursor: Cursor
    """`base` is what the last request sent, and `new` has come since."""
    session: str
    key: str
    """The root of the tools' idempotency keys."""

    turn: Turn | None = None
    calls: list[OpenCall] = []  # noqa: RUF012
    large_results: list[OpenCall] = []  # noqa: RUF012
    """Those of the last step, in case they do not fit the context window."""
    unanswered: ModelCall | None = None
    """A request that failed, which a resume sends again as it was."""
    context: str = ""

    step: int = 0
    steps: int = 0
    """With those of sub-agents."""
    usage: Usage = Usage()
    unreported: Usage = Usage()
    unreported_steps: int = 0

    last: LastRequest | None = None
    floor_tokens: int = 0
    """The size of the first prompt since compaction, which another could not shrink."""
    ttl_seconds: int | None = None
    omit: tuple[str, ...] = ()
    pauses: Pauses = Pauses()
    resent_tokens: int = 0
    """History that was paid for again in full, because a stored cache was in use."""

    verdicts: dict[str, Verdict] = {}  # noqa: RUF012
    early: dict[str, tuple[Verdict, Decision]] = {}  # noqa: RUF012
    queue: list[Turn] = []  # noqa: RUF012
    answers: dict[str, RunResult | None] = {}  # noqa: RUF012

    def spend(self, usage: Usage, steps: int = 0) -> None:
        self.usage += usage
        self.unreported += usage
        self.steps += steps
        self.unreported_steps += steps

    def allowance(self, shares: int = 1) -> Budget:
        return self.plan.budget.left(self.steps, self.usage, shares)

    def results(self) -> list[Entry]:
        """A result for every open call, in call order, as every vendor demands."""
        return [open.result or open.error("Cancelled.") for open in self.calls]

    def loose(self) -> tuple[Ref, ...]:
        """Messages outside the cursor that a later run must be able to find."""
        turns = [*self.queue, *filter(None, [self.turn])]
        entries = (*(turn.prompt for turn in turns), *(call.result for call in self.calls))
        return tuple(entry for entry in entries if isinstance(entry, Ref))


class Checkpoint(Stored):
    state: State | None
    run_id: str = ""
    """The run whose history holds the transcript."""


class Submission(Ask):
    """The input of both workflows. Clients in any language set the fields up to `budget`."""

    agent: Annotated[str, Field(min_length=1, max_length=200)]
    key_salt: Annotated[str, Field(max_length=1_000)] = ""
    budget: Budget = Budget()

    caller: Caller | None = None
    state: State | None = None
    """Set to go on from another run or from a snapshot."""
    previous_run: str = ""
    """The run whose history holds the transcript. Without one, the client uploads it."""
