"""Recent runs together, by agent and prefix key."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from warmloop.activities.history import Unreadable
from warmloop.client import Client, RunStatus
from warmloop.errors import RunNotFound
from warmloop.records.usage import Usage, dollars
from warmloop.report import ledger, text
from warmloop.report.difference import Difference, first_difference
from warmloop.report.ledger import Ledger, Row, losses, total

SHOWN_KEYS = 8


@dataclass(frozen=True, slots=True)
class Drift:
    """One tenant's runs of an agent did not all begin with the same key."""

    runs: int
    keys: int
    unstable: bool
    """Most runs have a key of their own, which deploys do not explain."""
    between: tuple[str, str]
    """The runs on either side of the latest change."""
    difference: Difference | None


@dataclass(slots=True)
class AgentReport:
    name: str
    ledgers: list[Ledger]
    """Oldest first."""
    drift: Drift | None = None

    @property
    def rows(self) -> list[Row]:
        return [row for one in self.ledgers for row in one.rows]

    def by_key(self) -> list[tuple[str, list[Row]]]:
        """The latest first."""
        by_key: dict[str, list[Row]] = {}
        for row in reversed(self.rows):
            by_key.setdefault(row.plan.prefix_key, []).append(row)
        return list(by_key.items())


@dataclass(slots=True)
class Fleet:
    agents: list[AgentReport] = field(default_factory=list)
    """The dearest first."""
    unreadable: list[str] = field(default_factory=list)


async def survey(client: Client, *, agent: str | None, since: datetime | None, limit: int) -> Fleet:
    """A sub-agent's run counts under its own agent, and not under its parent's."""
    fleet, slots = Fleet(), asyncio.Semaphore(ledger.PARALLEL_READS)
    by_agent: dict[str, list[Ledger]] = {}

    async def take(status: RunStatus) -> None:
        try:
            async with slots:
                with contextlib.suppress(RunNotFound):  # The list lags behind retention.
                    if (one := await ledger.read(client, status, sub_agents=False)).rows:
                        by_agent.setdefault(one.rows[0].call.agent, []).append(one)
        except Unreadable:
            fleet.unreadable.append(status.id)

    await asyncio.gather(*map(take, await _latest(client, agent, since, limit)))
    for name, ledgers in by_agent.items():
        ledgers.sort(key=lambda one: one.rows[0].scheduled_at)
        fleet.agents.append(AgentReport(name, ledgers, await _drift(ledgers)))
    fleet.agents.sort(key=lambda one: (-(_usage(one.rows).cost_usd or 0), one.name))
    return fleet


async def _latest(client: Client, agent: str | None, since: datetime | None, limit: int) -> list[RunStatus]:
    """Oldest first."""
    found: list[RunStatus] = []
    read = 0
    async for status in client.runs(agent):
        # An open conversation may have begun long before and still be busy.
        if since is None or status.closed_at is None or status.closed_at >= since:
            found.append(status)
        if (read := read + 1) == limit:
            break
    return found[::-1]


async def _drift(ledgers: list[Ledger]) -> Drift | None:
    """Tenants differ by design, so each is compared with itself, and the worst is told."""
    by_tenant: dict[str, list[Ledger]] = {}
    for one in ledgers:
        by_tenant.setdefault(one.rows[0].plan.tenant, []).append(one)
    runs = max(by_tenant.values(), key=lambda group: len(set(map(_key, group))))
    changes = [(old, new) for old, new in itertools.pairwise(runs) if _key(old) != _key(new)]
    if not changes:
        return None
    (old, new), keys = changes[-1], len(set(map(_key, runs)))
    difference = first_difference(await old.definition(old.rows[0]), await new.definition(new.rows[0]))
    unstable = keys == len(runs) or keys > max(len(runs) / 2, 2)
    return Drift(len(runs), keys, unstable, (old.status.id, new.status.id), difference)


def _key(one: Ledger) -> str:
    return one.rows[0].plan.prefix_key


def _usage(rows: list[Row]) -> Usage:
    return total(row.billed for row in rows)


def _figures(rows: list[Row]) -> dict[str, Any]:
    usage = _usage(rows)
    return {
        "runs": len({row.run.workflow_id for row in rows}),
        "calls": len(rows),
        "hit_rate": usage.hit_rate,
        "usage": usage.model_dump(mode="json"),
        "misses": [dataclasses.asdict(loss) for loss in losses(rows)],
    }


def as_json(fleet: Fleet) -> dict[str, Any]:
    agents = [
        {
            "agent": agent.name,
            **_figures(agent.rows),
            "keys": [
                {"prefix_key": key, "model": rows[0].plan.model, **_figures(rows)}
                for key, rows in agent.by_key()
            ],
            "drift": agent.drift and dataclasses.asdict(agent.drift),
        }
        for agent in fleet.agents
    ]
    return {"agents": agents, "unreadable": fleet.unreadable}


def _key_cells(key: str, rows: list[Row]) -> list[str]:
    usage, found = _usage(rows), losses(rows)
    return [
        key[:8],
        rows[0].plan.model,
        f"{len({row.run.workflow_id for row in rows}):,}",
        f"{len(rows):,}",
        f"{usage.hit_rate:.1%}",
        dollars(usage.cost_usd),
        dollars(usage.saved_usd),
        found[0].cause.label if found else "",
    ]


def _agent_lines(agent: AgentReport) -> Iterator[str]:
    rows, keys = agent.rows, agent.by_key()
    yield text.printable(f"Agent {agent.name}")
    yield from [text.totals(_usage(rows)), ""]
    headings = ("Key", "Model", "Runs", "Calls", "Hit rate", "Cost", "Saving", "Dearest cause")
    yield from text.table(headings, [_key_cells(*key) for key in keys[:SHOWN_KEYS]])
    if len(keys) > SHOWN_KEYS:
        yield f"and {len(keys) - SHOWN_KEYS:,} older keys, which --json lists"
    if found := losses(rows):
        yield from ["", *text.loss_table(found)]
    if drift := agent.drift:
        how = "changes from run to run, so runs share no cache" if drift.unstable else "has changed"
        yield from ["", f"The key {how}: {drift.keys:,} keys in {drift.runs:,} runs."]
        yield text.printable(f"From {drift.between[0]} to {drift.between[1]}: {drift.difference}")


def lines(fleet: Fleet) -> Iterator[str]:
    for index, agent in enumerate(fleet.agents):
        yield from ["", ""] if index else []
        yield from _agent_lines(agent)
    if not fleet.agents:
        yield "No run with a model call was found."
    if fleet.unreadable:
        yield text.printable(
            f"Left out: {len(fleet.unreadable):,} that cannot be read, such as {fleet.unreadable[0]}. "
            "They may need --codec."
        )
