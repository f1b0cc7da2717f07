"""Every model call of a run, with its hint, its bill and its miss. It is read from history alone."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from warmloop.activities.history import CHILD, START, Item, Run, Sealed, Unreadable
from warmloop.activities.transcripts import Transcripts
from warmloop.cache.diagnosis import Cause, Miss, diagnose
from warmloop.client import Client, RunStatus
from warmloop.connection import translated
from warmloop.errors import RunNotFound
from warmloop.records import names
from warmloop.records.calls import ModelCall, ModelResult
from warmloop.records.messages import Message
from warmloop.records.plan import Pinned, Plan
from warmloop.records.run import LastRequest, RunResult, Submission
from warmloop.records.transcript import Cursor, Definition
from warmloop.records.usage import Usage
from warmloop.records.wire import attempts_of
from warmloop.report.difference import first_difference

PARALLEL_READS = 8
_NO_MESSAGE = Message(role="assistant")


@dataclass(slots=True)
class Row:
    run: Run
    plan: Plan
    call: ModelCall
    scheduled_at: float
    started_at: float
    result: ModelResult | None = None
    """Without its message."""
    billed: Usage = field(default_factory=Usage)
    """With failed attempts and storage."""
    gap: float | None = None
    """Seconds on the vendor's clock since this run's previous request began."""
    miss: Miss | None = None
    error: str = ""

    def as_json(self) -> dict[str, Any]:
        call, result = self.call, self.result
        return {
            "run": self.run.workflow_id,
            "agent": call.agent,
            "model": self.plan.model,
            "step": call.step,
            "purpose": call.purpose,
            "status": "answered" if result else "failed" if self.error else "unanswered",
            "started_at": self.started_at,
            "gap_seconds": self.gap,
            "cache": call.cache and call.cache.model_dump(mode="json"),
            "fate": result and result.cache.model_dump(mode="json"),
            "usage": result and result.usage.model_dump(mode="json"),
            "billed": self.billed.model_dump(mode="json"),
            "miss": self.miss and dataclasses.asdict(self.miss),
            "diagnostic": result.diagnostic if result else "",
            "error": self.error,
        }


@dataclass(frozen=True, slots=True)
class Loss:
    """All misses of one cause."""

    cause: Cause
    calls: int
    tokens: int
    usd: float | None


def losses(rows: Iterable[Row]) -> list[Loss]:
    """Dearest first."""
    by_cause: dict[Cause, list[Miss]] = {}
    for row in rows:
        if row.miss:
            by_cause.setdefault(row.miss.cause, []).append(row.miss)
    found = []
    for cause, misses in by_cause.items():
        known = [miss.usd for miss in misses if miss.usd is not None]
        usd = round(sum(known), 10) if len(known) == len(misses) else None
        found.append(Loss(cause, len(misses), sum(miss.tokens for miss in misses), usd))
    return sorted(found, key=lambda loss: (loss.usd or 0, loss.tokens), reverse=True)


def total(usages: Iterable[Usage]) -> Usage:
    return sum(usages, Usage())


@dataclass(slots=True)
class Ledger:
    status: RunStatus
    rows: list[Row] = field(default_factory=list)
    missing: list[tuple[str, Usage]] = field(default_factory=list)
    """What retention has taken, and what the runs that remain say that it used."""
    definitions: dict[str, Definition] = field(default_factory=dict)

    @property
    def usage(self) -> Usage:
        return total([*(usage for _, usage in self.missing), *(row.billed for row in self.rows)])

    async def definition(self, row: Row) -> Definition:
        own = row.call.prompt.definition
        if own not in self.definitions:
            # It came as a parcel: a very large one, a snapshot's, or one from a run that is gone.
            with translated(row.run.workflow_id):
                self.definitions[own] = (await Transcripts().load(row.run, Cursor(definition=own))).definition
        return self.definitions[own]

    def as_json(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "id": self.status.id,
            "agent": self.status.agent,
            "status": self.status.status,
            "calls": [row.as_json() for row in self.rows],
            "usage": usage.model_dump(mode="json"),
            "hit_rate": usage.hit_rate,
            "misses": [dataclasses.asdict(loss) for loss in losses(self.rows)],
            "missing": [what for what, _ in self.missing],
        }


async def read(client: Client, status: RunStatus, *, sub_agents: bool = True) -> Ledger:
    """Follows continue-as-new and resumes. Calls are in the order in which they were scheduled."""
    ledger, slots = Ledger(status), asyncio.Semaphore(PARALLEL_READS)

    async def follow(id: str) -> None:
        async with slots:
            reader = _Reader(ledger)
            with translated(id):
                await reader.read(await client.find(id))
        if sub_agents:
            await asyncio.gather(*(follow_child(*child) for child in reader.children.items()))

    async def follow_child(id: str, answer: Sealed | None) -> None:
        try:
            await follow(id)
        except RunNotFound:
            usage = (await answer.read(RunResult)).usage if answer else Usage()
            ledger.missing.append((f"sub-agent run {id}", usage))

    await follow(status.id)
    ledger.rows.sort(key=lambda row: (row.scheduled_at, row.run.workflow_id))
    return ledger


async def _items(run: Run) -> list[Item]:
    return [item async for item in run.forwards() if item.name != names.TOOL]


class _Reader:
    """Goes through one workflow's runs, and keeps what the workflow knew of its last request."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.children: dict[str, Sealed | None] = {}
        self._plan: Plan | None = None
        self._last: LastRequest | None = None
        self._last_step: Row | None = None
        self._previous_start: float | None = None
        self._open: dict[int, tuple[Row, LastRequest | None]] = {}

    async def read(self, latest: Run) -> None:
        runs = await latest.lineage()
        for start in range(0, len(runs), PARALLEL_READS):
            batch = runs[start : start + PARALLEL_READS]
            for run, items in zip(batch, await asyncio.gather(*map(_items, batch)), strict=True):
                for item in items:
                    await self._take(run, item)
                self._open.clear()

    async def _take(self, run: Run, item: Item) -> None:
        if item.failure and item.event_id in self._open:
            (row, _), error = self._open.pop(item.event_id), await item.failure()
            row.error, row.billed = str(error), attempts_of(error).used
        elif item.name in (names.MODEL, names.PING) and item.input:
            if item.result:
                await self._answered(item, await item.result.read(ModelResult))
            else:
                self._scheduled(run, item, await item.input.read(ModelCall))
        elif item.name == names.PIN and item.result:
            pinned = await item.result.read(Pinned)
            self._plan = pinned.plan
            if pinned.definition:
                self.ledger.definitions[pinned.digest] = pinned.definition
        elif item.name == CHILD and (item.run_id or item.result):
            self.children[item.workflow_id] = item.result
        elif item.name == START and item.input:
            # Any client can submit anything. A missing codec shows at the next record.
            with contextlib.suppress(Unreadable):
                self._started(run, await item.input.read(Submission))

    def _started(self, run: Run, submission: Submission) -> None:
        if state := submission.state:
            if self._plan is None and submission.previous_run:
                self.ledger.missing.append((f"steps 1 to {state.step} of {run.workflow_id}", state.usage))
                self._last = state.last
            self._plan = state.plan

    def _scheduled(self, run: Run, item: Item, call: ModelCall) -> None:
        if self._plan is None:
            raise Unreadable(f"The history of {run.workflow_id} has a model call but no pinned agent")
        row = Row(run, self._plan, call, item.time, item.time)
        self.ledger.rows.append(row)
        self._open[item.event_id] = (row, self._last)

    async def _answered(self, item: Item, result: ModelResult) -> None:
        row, last = self._open.pop(item.event_id)
        row.result, row.billed = result.model_copy(update={"message": _NO_MESSAGE}), result.billed
        at = row.started_at = result.started_within(row.scheduled_at, item.time)
        if self._previous_start is not None:
            row.gap = round(max(at - self._previous_start, 0) * row.plan.limits.clock_speed, 3)
        self._previous_start = at
        row.miss = await self._located(row, diagnose(row.plan, row.call, result, last, at))
        if row.call.purpose == "ping" and last:
            last.pings, last.touched_at = last.pings + 1, at
        elif row.call.purpose == "step":
            self._last_step, self._last = (
                row,
                LastRequest.model_construct(
                    call=row.call,
                    usage=result.usage,
                    lifetime_seconds=result.cache.lifetime_seconds,
                    started_at=at,
                    touched_at=at,
                ),
            )

    async def _located(self, row: Row, miss: Miss | None) -> Miss | None:
        """Say where a prefix changed. The workflow cannot, as it holds no prompt text."""
        if miss and miss.cause == Cause.PREFIX_CHANGED and self._last_step:
            before, after = await self.ledger.definition(self._last_step), await self.ledger.definition(row)
            if difference := first_difference(before, after):
                return dataclasses.replace(miss, detail=str(difference))
        return miss
