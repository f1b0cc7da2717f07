"""Showing a run while it goes on: its steps, its approvals and its end. Only the answer goes to stdout."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import typer
from temporalio.exceptions import TemporalError

from warmloop.cli.common import command, note, print_json, safe
from warmloop.cli.terminal import LiveArea, interactive
from warmloop.client import Client, RunStatus, no_worker
from warmloop.errors import RunFailed, WarmloopError
from warmloop.hooks import HookContext, HookEvent
from warmloop.local import PRIVATE
from warmloop.records.run import PendingApproval, RunResult
from warmloop.records.usage import Usage, dollars

# No event tells of a remote sub-agent's approval, or of one that was waiting before this command began.
POLL_SECONDS = 2
SHOWN_CHARACTERS = 200


class Watcher:
    def __init__(self, client: Client, id: str | None, codec: str | None, target: str | None = None) -> None:
        self.client, self.id, self._codec, self._target = client, id or "", codec, target
        self._area, self._look = LiveArea(), asyncio.Event()
        self._watching = False
        self._announced: set[tuple[str, str]] = set()

    def show(self, context: HookContext) -> None:
        if not self._watching:
            return  # The call of an interrupted turn takes a moment to stop.
        area, data = self._area, context.data
        if not self.id:
            self.id = context.run_id
            note(f"run {self.id}  {self.client.url(self.id) or ''}")
        match context.event:
            case HookEvent.LLM_REQUEST:
                area.doing, area.text = f"step {context.step}: calling the model", ""
            case HookEvent.LLM_TEXT:
                area.text += data["text"]
            case HookEvent.LLM_RETRY:
                area.text = ""
                note(f"step {context.step}: calling the model again")
            case HookEvent.LLM_RESPONSE:
                area.doing, area.text = "working", ""
                note(f"step {context.step}: {_spent(data['usage'])}")
                if data["tool_calls"] and data["text"].strip():
                    note(f"  says: {brief(data['text'])}")
            case HookEvent.TOOL_CALL:
                area.doing = f"step {context.step}: running {data['tool']}"
                note(f"  {data['tool']} {brief(data['arguments'])}")
            case HookEvent.TOOL_RESULT if data["is_error"]:
                note(f"  {data['tool']} failed: {brief(data['text'])}")
            case HookEvent.APPROVAL:
                self._look.set()

    async def follow(self, events: AsyncGenerator[HookContext, None]) -> RunResult:
        async with self.watching(), contextlib.aclosing(events):
            async for event in events:
                self.show(event)
        result: RunResult = event.data["result"]
        return result

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        self._area.doing, self._area.text = "working", ""
        # What tools and hooks print is no part of the answer.
        with contextlib.redirect_stdout(sys.stderr), self._area.shown():
            approvals = asyncio.create_task(self._watch_approvals())
            self._watching = True
            try:
                yield
            finally:
                self._watching = False
                approvals.cancel()
                await asyncio.wait([approvals])

    async def _watch_approvals(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._look.wait(), POLL_SECONDS)
            self._look.clear()
            for call in await self._pending() or ():
                if (call.run_id, call.call_id) in self._announced:
                    continue
                self._announced.add((call.run_id, call.call_id))
                self._area.doing = "waiting for approval"
                for line in approval_lines(call, self._codec):
                    note(line)
                if interactive():
                    await self._ask(call)

    async def _pending(self) -> list[PendingApproval] | None:
        """`None` when the run has not started, or no worker answers."""
        with contextlib.suppress(WarmloopError, TemporalError):
            return await self.client.pending(self.id)
        return None

    async def _ask(self, call: PendingApproval) -> None:
        asking = asyncio.create_task(self._area.ask("Approve? [y/N] "))
        try:
            while not (await asyncio.wait([asking], timeout=POLL_SECONDS))[0]:
                if (waiting := await self._pending()) is not None and call not in waiting:
                    return  # It was decided elsewhere.
        finally:
            asking.cancel()
            await asyncio.wait([asking])
        try:
            decide = self.client.approve if asking.result().lower() in ("y", "yes") else self.client.deny
            await decide(call.run_id, call.call_id)
        except WarmloopError as error:
            note(f"error: {error}")

    def _say_how_to_resume(self) -> None:
        line = command("resume", self.id, *filter(None, [self._target]), codec=self._codec)
        note(f"To go on from where it stopped: {line}")

    def say_failed(self, error: RunFailed) -> None:
        self.id = error.id
        note(f"error: {error}")
        self._say_how_to_resume()

    @contextlib.contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except RunFailed as error:
            self.say_failed(error)
            raise typer.Exit(1) from None

    @contextlib.contextmanager
    def interruption(self) -> Iterator[None]:
        """For a run that this process serves, which Ctrl-C cancels."""
        try:
            yield
        except asyncio.CancelledError:
            if self.id:
                self._say_how_to_resume()
            raise


async def wait_for(client: Client, id: str, codec: str | None, *, as_json: bool) -> None:
    """Follow a run that workers serve, to its end."""
    watcher = Watcher(client, id, codec)
    try:
        with watcher.failures():
            finish(await watcher.follow(client.events(id)), as_json=as_json)
    except asyncio.CancelledError:
        note(f"The run goes on. To stop it: {command('cancel', id, codec=codec)}")
        raise


def brief(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."


def _spent(usage: Usage) -> str:
    cost = "" if usage.cost_usd is None else f", {dollars(usage.cost_usd)}"
    return (
        f"{usage.input_tokens:,} tokens in ({usage.cache_read_input_tokens:,} read from cache, "
        f"{usage.cache_creation_input_tokens:,} written), {usage.output_tokens:,} out{cost}"
    )


def approval_lines(call: PendingApproval, codec: str | None) -> list[str]:
    """The arguments are never cut, as they are what is approved."""
    return [
        f"Waiting for approval: {call.tool} {call.arguments}",
        *(f"  {command(verb, call.run_id, call.call_id, codec=codec)}" for verb in ("approve", "deny")),
    ]


def show_result(result: RunResult, *, as_json: bool = False) -> bool:
    """Returns whether there was an answer."""
    answered = result.stop_reason == "completed"
    note(f"total: {_spent(result.usage)}")
    if as_json:
        print_json(result)
    elif isinstance(result.output, str):
        print(safe(result.output), flush=True)
    elif answered:
        print_json(result.output)
    if not answered:
        note(f"Stopped without an answer ({result.stop_reason}): {result.detail}")
    return answered


def finish(result: RunResult, *, as_json: bool) -> None:
    if not show_result(result, as_json=as_json):
        raise typer.Exit(1)


def needs_its_program(found: RunStatus, codec: str | None) -> str:
    return (
        f"Run {found.id} belongs to the program that started it, and no worker serves it. "
        f"Start that program again, or: {command('resume', found.id, 'APP:AGENT', codec=codec)}"
    )


async def unserved(client: Client, found: RunStatus, codec: str | None) -> str:
    """What an open run lacks to go on, or nothing."""
    if found.status != "running" or await client.has_worker(found.id):
        return ""
    return needs_its_program(found, codec) if PRIVATE in found.task_queue else no_worker(found.task_queue)


async def say_if_unserved(client: Client, found: RunStatus, codec: str | None) -> None:
    if lack := await unserved(client, found, codec):
        note(lack)


async def say_if_not_ours(client: Client, found: RunStatus | None, codec: str | None) -> None:
    """A process that has the agent still leaves a run on a named queue to that queue's workers."""
    if found and PRIVATE not in found.task_queue:
        note(f"Run {found.id} is served by `warmloop worker`, so this command only waits for it.")
        await say_if_unserved(client, found, codec)
