"""Turning what a caller has into a workflow's input, and what is too large for that into uploads."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from temporalio.client import Client, WorkflowHandle
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from warmloop.activities.history import Run
from warmloop.activities.runtime import upload
from warmloop.connection import translated
from warmloop.errors import ConfigError, Rejected
from warmloop.records import names
from warmloop.records.base import clean, explain
from warmloop.records.messages import Media
from warmloop.records.plan import Budget, Snapshot
from warmloop.records.run import MAX_PROMPT_BYTES, RunResult, State, Submission, TurnRequest
from warmloop.records.transcript import (
    MAX_HELD_BYTES,
    MAX_TRANSCRIPT_BYTES,
    Cursor,
    Head,
    Parcel,
    ref,
    shrink,
)
from warmloop.records.wire import MAX_PAYLOAD_BYTES, encode

A = TypeVar("A", Submission, TurnRequest)

MAX_ID_LENGTH = 500


@dataclass(frozen=True, slots=True)
class Packed(Generic[A]):
    input: A
    parcels: dict[str, Parcel] = field(default_factory=dict)

    async def upload(self, handle: WorkflowHandle[Any, Any]) -> None:
        for parcel_id, parcel in self.parcels.items():
            await upload(handle, parcel_id, parcel)


def new_id(agent: str) -> str:
    return f"{agent}-{uuid.uuid4().hex[:12]}"


def check_id(id: str) -> str:
    if not (isinstance(id, str) and 0 < len(id) <= MAX_ID_LENGTH and id.isprintable()):
        raise ConfigError(f"An id is 1 to {MAX_ID_LENGTH} printable characters, not {id!r:.80}")
    return id


def pack(kind: type[A], prompt: str | Sequence[str | Media] | None, **fields: Any) -> Packed[A]:
    if isinstance(prompt, str):
        prompt = clean(prompt)
    elif isinstance(prompt, list | tuple) and all(isinstance(part, str | Media) for part in prompt):
        prompt = tuple(clean(part) if isinstance(part, str) else part for part in prompt)
    elif prompt is not None:
        raise ConfigError(f"A prompt is text, or a list of text and Media, not {type(prompt).__name__}")
    try:
        asked = kind(prompt=prompt, **fields)
    except ValidationError as error:
        raise ConfigError(f"The submission is not valid: {explain(error)}") from None
    message = asked.entry()
    if message is None or (link := ref(message)).size <= MAX_PAYLOAD_BYTES:
        return Packed(asked)
    if link.size > MAX_PROMPT_BYTES:
        raise ConfigError(
            f"The prompt has {link.size:,} bytes with its files in base64, over {MAX_PROMPT_BYTES:,}"
        )
    return Packed(asked.model_copy(update={"prompt": link}), {link.digest: Parcel(loose=(message,))})


def pack_start(
    agent: str,
    prompt: str | Sequence[str | Media] | None,
    *,
    key_salt: str = "",
    budget: Budget = Budget(),  # noqa: B008
    snapshot: Snapshot | None = None,
    metadata: Mapping[str, Any] | None = None,
    stream_text: bool = False,
) -> Packed[Submission]:
    packed = pack(
        Submission,
        prompt,
        agent=agent,
        key_salt=key_salt,
        budget=budget,
        metadata=metadata or {},
        stream_text=stream_text,
    )
    if snapshot is None:
        return packed
    if snapshot.plan.agent != agent:
        raise ConfigError(f"The snapshot is of agent {snapshot.plan.agent!r}, not {agent!r}")
    if key_salt:
        raise ConfigError("A snapshot keeps the tenant that it has, so it takes no key_salt")
    state = _state_of(snapshot, budget)
    size = state.cursor.head.size + sum(len(parcel.compact()) for parcel in packed.parcels.values())
    if size > MAX_HELD_BYTES:
        raise ConfigError(f"The snapshot and prompt have {size:,} bytes, far over {MAX_TRANSCRIPT_BYTES:,}")
    whole = Parcel(definition=snapshot.definition, chain=snapshot.messages)
    return Packed(
        packed.input.model_copy(update={"state": state}), packed.parcels | {state.cursor.definition: whole}
    )


def _state_of(snapshot: Snapshot, budget: Budget) -> State:
    plan, sent = snapshot.plan, snapshot.sent
    if budget.usd is not None and plan.traits.input_price is None:
        raise ConfigError(f"A budget in dollars needs a price, and none is known for {plan.model!r}")
    return State(
        plan=plan.model_copy(update={"budget": plan.budget.tighter(budget)}),
        cursor=Cursor(
            definition=snapshot.definition.digest,
            base=Head().then(snapshot.messages[:sent]),
            new=tuple(shrink(message, 0) for message in snapshot.messages[sent:]),
            unsigned=snapshot.unsigned,
        ),
        session=snapshot.session,
        key=uuid.uuid4().hex,
        ttl_seconds=snapshot.ttl_seconds,
        omit=snapshot.omit,
    )


def start_options(agent: str, id: str, task_queue: str) -> dict[str, Any]:
    return {
        "id": check_id(id),
        "task_queue": task_queue,
        "memo": {names.AGENT_MEMO: agent},
        # Also after it has closed, so that a client's retry never runs it twice.
        "id_reuse_policy": WorkflowIDReusePolicy.REJECT_DUPLICATE,
    }


async def start(
    temporal: Client, workflow: str, packed: Packed[Submission], id: str, task_queue: str
) -> bool:
    """Start the workflow, unless this id has one. Returns whether it is open."""
    agent = packed.input.agent
    with translated(id):
        try:
            handle = await temporal.start_workflow(
                workflow,
                encode(packed.input),
                request_eager_start=True,
                **start_options(agent, id, task_queue),
            )
        except WorkflowAlreadyStartedError:
            handle = temporal.get_workflow_handle(id)
            earlier = await handle.describe()
            if (
                earlier.workflow_type != workflow
                or await earlier.memo_value(names.AGENT_MEMO, agent) != agent
            ):
                raise Rejected(f"The id {id} belongs to another agent or kind of workflow") from None
            # Its first client may have died in mid-upload.
            if not packed.parcels or earlier.close_time or await _has_begun(await Run.find(temporal, id)):
                return earlier.close_time is None
        await packed.upload(handle)
    return True


async def _has_begun(run: Run) -> bool:
    async for item in run.forwards():
        if item.name in (names.MODEL, names.IMPORT):
            return True
    return False


def typed(result: RunResult, output_type: type[BaseModel] | None) -> RunResult:
    if output_type is None or result.output is None:
        return result
    try:
        return result.model_copy(update={"output": output_type.model_validate_json(to_json(result.output))})
    except ValidationError as error:
        raise ConfigError(
            f"The output of {result.id} is no {output_type.__name__}: {explain(error)}"
        ) from None
