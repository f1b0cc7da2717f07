"""What a workflow pins about its agent, beside the definition."""

import math
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PositiveInt, model_serializer

from warmloop.records.base import Record, Stored
from warmloop.records.hint import PromptCachePolicy
from warmloop.records.messages import Message
from warmloop.records.model import Traits
from warmloop.records.transcript import Definition
from warmloop.records.usage import Usage

Seconds = Annotated[float, Field(ge=0.001, le=365 * 86_400)]


class Budget(Record):
    """A cap on a run or a whole conversation, with its sub-agents. It is checked before each request."""

    model_config = ConfigDict(extra="forbid")

    steps: Annotated[int, Field(ge=0)] | None = None
    tokens: Annotated[int, Field(ge=0)] | None = None
    """Input and output together."""
    usd: Annotated[float, Field(ge=0)] | None = None

    def tighter(self, other: "Budget") -> "Budget":
        theirs = vars(other)
        return Budget(
            **{
                name: min((cap for cap in (mine, theirs[name]) if cap is not None), default=None)
                for name, mine in vars(self).items()
            }
        )

    def left(self, steps: int, usage: Usage, shares: int = 1) -> "Budget":
        """One of several equal shares of what remains."""
        tokens = usage.input_tokens + usage.output_tokens
        # Tokens at an unknown price must not pass for free ones.
        cost = (math.inf if tokens else 0) if usage.cost_usd is None else usage.cost_usd
        return Budget(
            steps=None if self.steps is None else max(self.steps - steps, 0) // shares,
            tokens=None if self.tokens is None else max(self.tokens - tokens, 0) // shares,
            usd=None if self.usd is None else max(self.usd - cost, 0) / shares,
        )

    @property
    def spent(self) -> str:
        """The name of a cap that has reached zero, if any."""
        return next((name for name, cap in vars(self).items() if cap == 0), "")


class Limits(Record):
    """Timeouts, in seconds, and sizes. They are pinned when a run starts."""

    model_config = ConfigDict(extra="forbid")

    heartbeat_timeout: Annotated[float, Field(ge=1, le=3_600)] = 6
    """How long a dead worker goes unnoticed. Shorter costs more actions on Temporal Cloud."""
    model_timeout: Seconds = 1_200
    """For one attempt at a model call."""
    retry_for: Annotated[float, Field(ge=0)] = 1_800
    """How long transient vendor errors are retried before the run fails and can be resumed."""
    tool_timeout: Seconds = 600
    approval_timeout: Seconds = 86_400
    ping_margin: Annotated[float, Field(ge=15, le=240)] = 15
    """How long before a cache entry ends its ping is due. A failover has to fit into it."""
    tool_result_bytes: Annotated[int, Field(ge=200)] = 100_000
    """Text beyond this reaches the model cut, with a note."""
    rollover_events: Annotated[int, Field(ge=20, le=20_000)] = 8_000
    """History length at which a run continues as new. A longer history takes longer to replay."""
    clock_speed: Annotated[float, Field(ge=1)] = 1
    """For tests: how much faster than real time the vendor's clock runs."""

    @model_serializer
    def _in_full(self) -> dict[str, Any]:
        # A later release may choose other defaults, and an open run must keep these.
        return vars(self)


class ToolRule(Record):
    idempotent: bool = False
    inline: bool = False
    approval: bool = False
    timeout: float | None = None
    agent: str = ""
    """The sub-agent that this tool starts."""


class PinRequest(Stored):
    """What a submission adds to its agent's definition."""

    agent: str
    tenant: str = ""
    budget: Budget = Budget()


class Plan(Record):
    """All that the loop decides from. It holds no prompt text, so it stays small."""

    asked: PinRequest
    model: str
    prefix_key: str
    binding: str
    """A digest of all that signed reasoning and cached history depend on."""
    prefix_tokens: int
    """An estimate for the system prompt and tools."""
    head_breakpoints: tuple[str, ...]
    policy: PromptCachePolicy | None
    """Without its salt."""
    tenant: str
    traits: Traits
    limits: Limits
    max_steps: PositiveInt
    budget: Budget
    tools: dict[str, ToolRule]
    compact_at: int | None
    """The prompt size in tokens that starts compaction: 0 for overflow errors only, `None` for never."""
    fixed_output_limit: bool
    has_context: bool
    structured: bool

    @property
    def agent(self) -> str:
        return self.asked.agent

    @property
    def fixed_ttl(self) -> int | None:
        ttl = self.policy.ttl_seconds if self.policy else None
        return None if ttl == "auto" else ttl


class Pinned(Stored):
    plan: Plan
    digest: str
    definition: Definition | None
    """`None` when it was large enough to travel as a parcel."""


class Adoption(Stored):
    """What it cost a conversation to take on its agent's current definition."""

    prefix_key: str
    previous_prefix_key: str
    lost_tokens: int
    """The cached prompt that the next request cannot read."""
    unsigned_messages: int
    """How many messages go on without their signed reasoning."""
    detail: str


class Snapshot(Stored):
    """A conversation that can be saved, and continued or forked on any server."""

    plan: Plan
    definition: Definition
    messages: tuple[Message, ...]
    unsigned: int
    session: str
    sent: int
    """How many messages the last request held, so that the next one can read its cache entry."""
    ttl_seconds: int | None
    omit: tuple[str, ...]
