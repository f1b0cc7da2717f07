"""The commands that act on runs that exist."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmloop.cli.common import (
    Codec,
    Json,
    RunId,
    Wait,
    connect,
    execute,
    load_served,
    note,
    print_json,
    safe_line,
)
from warmloop.errors import ConfigError, Rejected

if TYPE_CHECKING:
    from warmloop.agent import Agent
    from warmloop.client import Client, RunStatus
    from warmloop.conversations import Conversation

app = typer.Typer()

ANSWER_TIMEOUT = 30

CallId = Annotated[str, typer.Argument(metavar="CALL_ID", help="From `warmloop pending`.")]


@app.command("list")
def list_runs(
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's.")] = None,
    running: Annotated[bool, typer.Option("--running", help="Only those that are open.")] = False,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The most to show.")] = 20,
    as_json: Json = False,
    codec: Codec = None,
) -> None:
    """List runs and conversations, newest first."""

    async def work() -> "list[RunStatus]":
        runs: list[RunStatus] = []
        async for found in (await connect(codec)).runs(agent, running=running):
            if len(runs) == limit:
                note(f"These are the newest {limit}. --limit shows more.")
                break
            runs.append(found)
        return runs

    runs = execute(work())
    if as_json:
        print_json(runs)
    elif runs:
        _print_table([["ID", "AGENT", "KIND", "STATUS", "STARTED"], *map(_row, runs)])
    else:
        note("There are no runs.")


def _row(found: "RunStatus") -> list[str]:
    kind = "conversation" if found.conversation else "sub-agent" if found.parent_id else "run"
    started = f"{found.started_at.astimezone():%Y-%m-%d %H:%M:%S}"
    return [safe_line(found.id), safe_line(found.agent) or "-", kind, found.status, started]


def _print_table(rows: list[list[str]]) -> None:
    """A line for each row however narrow the terminal, so that an id is never cut."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@contextlib.asynccontextmanager
async def _answered(client: "Client", id: str, codec: str | None) -> AsyncIterator[None]:
    """For what only a worker can answer, which would otherwise wait for ever."""
    import asyncio

    from warmloop.cli.watching import unserved

    if lack := await unserved(client, await client.status(id), codec):
        raise Rejected(f"This needs a worker. {lack}")
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT):
            yield
    except TimeoutError:
        raise Rejected(f"No worker answered for run {id} within {ANSWER_TIMEOUT} s. Try again") from None


@app.command()
def pending(id: RunId, as_json: Json = False, codec: Codec = None) -> None:
    """Show the tool calls that wait for approval."""
    from warmloop.cli.watching import approval_lines

    async def work() -> None:
        client = await connect(codec)
        async with _answered(client, id, codec):
            calls = await client.pending(id)
        if as_json:
            print_json(calls)
        elif calls:
            print(*(safe_line(line) for call in calls for line in approval_lines(call, codec)), sep="\n")
        else:
            note(f"No call of run {id} waits for approval.")

    execute(work())


@app.command()
def approve(id: RunId, call_id: CallId, codec: Codec = None) -> None:
    """Let a tool call run."""

    async def work() -> None:
        client = await connect(codec)
        async with _answered(client, id, codec):
            await client.approve(id, call_id)
        note(f"Approved {call_id}.")

    execute(work())


@app.command()
def deny(
    id: RunId,
    call_id: CallId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="The model is told this.")] = "",
    codec: Codec = None,
) -> None:
    """Refuse a tool call. The model goes on without it."""

    async def work() -> None:
        client = await connect(codec)
        async with _answered(client, id, codec):
            await client.deny(id, call_id, reason)
        note(f"Denied {call_id}.")

    execute(work())


@app.command()
def cancel(
    id: RunId,
    turn: Annotated[bool, typer.Option("--turn", help="Interrupt a conversation's turn only.")] = False,
    codec: Codec = None,
) -> None:
    """Stop a run. What it has finished is kept."""
    from warmloop.cli.watching import unserved

    async def work() -> None:
        client = await connect(codec)
        found = await client.status(id)
        if not turn:
            await client.cancel(id)
            lack = await unserved(client, await client.status(id), codec)
            note(f"Run {id} will stop once it is served. {lack}" if lack else f"Cancelled {id}.")
        elif found.conversation:
            async with _answered(client, id, codec):
                await _conversation(client, found).interrupt()
            note(f"Conversation {id} stays open, and its turn, if one was running, is interrupted.")
        else:
            raise Rejected(f"--turn is for conversations, and {id} is a single run")

    execute(work())


def _conversation(client: "Client", found: "RunStatus") -> "Conversation":
    # The name only matters to a first turn, and cannot be read without the run's codec.
    return client.conversation(found.agent or "unknown", id=found.id, task_queue=found.task_queue)


@app.command()
def resume(
    id: RunId,
    target: Annotated[
        str | None, typer.Argument(metavar="[APP:AGENT]", help="Serve the run in this process.")
    ] = None,
    wait: Wait = False,
    as_json: Json = False,
    codec: Codec = None,
) -> None:
    """Go on with a run that crashed, failed or was cancelled."""
    if target:
        execute(_resume_here(load_served(target), target, id, codec, as_json=as_json))
    else:
        execute(_resume_on_workers(id, codec, wait=wait, as_json=as_json))


async def _resume_here(agent: "Agent", target: str, id: str, codec: str | None, *, as_json: bool) -> None:
    from warmloop import local
    from warmloop.cli import watching

    client = await connect(codec)
    await watching.say_if_not_ours(client, await client.status(id), codec)
    watcher = watching.Watcher(client, id, codec, target)
    with watcher.failures(), watcher.interruption(), local.listening(agent, id, watcher.show):
        async with watcher.watching():
            result = await agent.resume(id, client=client)
    watching.finish(result, as_json=as_json)


async def _resume_on_workers(id: str, codec: str | None, *, wait: bool, as_json: bool) -> None:
    from warmloop.cli import watching
    from warmloop.local import PRIVATE

    client = await connect(codec)
    before = await client.status(id)
    private = PRIVATE in before.task_queue
    if private and before.status not in ("running", "completed"):
        raise Rejected(watching.needs_its_program(before, codec))
    found = await client.resume(id)
    lack = await watching.unserved(client, found, codec)
    # A failed turn leaves its conversation open, and only a worker can take it up again.
    has_turn = found.conversation and before.status == "running"
    if lack and (private or has_turn):
        raise Rejected(f"This needs a worker. {lack}")
    if has_turn:
        watcher = watching.Watcher(client, id, codec)
        with watcher.failures():
            async with watcher.watching():
                result = await _conversation(client, found).resume()
        watching.finish(result, as_json=as_json)
        return
    state = {"running": "is still open", "completed": "has completed"}.get(before.status, "is resumed")
    note(f"Run {id} {state}. {lack}")
    if wait and not found.conversation:
        await watching.wait_for(client, id, codec, as_json=as_json)
    elif as_json:
        print_json(found)


@app.command()
def snapshot(
    id: RunId,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that does not exist yet.")],
    codec: Codec = None,
) -> None:
    """Save a transcript, to go on from with --snapshot."""

    async def work() -> None:
        saved = await (await connect(codec)).snapshot(id)
        try:
            # It holds every prompt, in the clear.
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise ConfigError(f"{file} exists already. Remove it, or choose another name") from None
        with os.fdopen(descriptor, "w", encoding="utf-8") as output:
            output.write(saved.model_dump_json())
        note(f"Saved {len(saved.messages)} messages to {file}.")

    execute(work())
