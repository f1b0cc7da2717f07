"""The demo's course: one run on two worker processes, of which the first is killed."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import typer
from temporalio.exceptions import TemporalError

from warmloop.cli.common import command, connect, safe, safe_line
from warmloop.cli.terminal import LiveArea
from warmloop.cli.watching import brief
from warmloop.client import Client
from warmloop.demo import NAME
from warmloop.demo.folder import Folder
from warmloop.demo.reader import HEARTBEAT_TIMEOUT
from warmloop.demo.script import script
from warmloop.errors import ConfigError, WarmloopError
from warmloop.hooks import HookContext, HookEvent
from warmloop.providers import infer_provider
from warmloop.records.run import RunResult
from warmloop.records.usage import Usage, dollars
from warmloop.submissions import new_id
from warmloop.testing import Emulator
from warmloop.testing.emulator import Hold

CALLS_BEFORE_KILL = 2
EMULATED_LATENCY = 0.2
ROW = "{:>5}  {:>6}  {:>7}  {:>7}  {:>7}  {:>12}  {:>6}  {:>8}"


def _say(text: str = "") -> None:
    print(safe(text), flush=True)


def _say_row(call: object, worker: object, usage: Usage) -> None:
    counts = (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens)
    shown = (f"{count:,}" for count in (*counts, usage.uncached_input_tokens, usage.output_tokens))
    _say(ROW.format(call, worker, *shown, dollars(usage.cost_usd)))


class _Workers:
    """One process at a time."""

    def __init__(self, arguments: list[str], variables: dict[str, str]) -> None:
        self._arguments, self._variables = arguments, variables
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.started: list[subprocess.Popen[bytes]] = []

    def start(self) -> int:
        process = subprocess.Popen(
            # -P, or a file in the user's folder could be imported in place of a library.
            [sys.executable, "-P", "-m", "warmloop.cli.demo_worker", *self._arguments],
            env=os.environ | self._variables,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        self.started.append(process)
        return process.pid

    def kill(self) -> None:
        for process in self.started:
            with process:
                process.kill()

    def close(self) -> None:
        self.kill()
        self._log.close()

    async def died(self) -> WarmloopError:
        """Returns if a worker ends unasked, which would leave the run waiting for ever."""
        while (code := self.started[-1].poll()) is None:
            await asyncio.sleep(0.1)
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return WarmloopError(f"The demo's worker ended with code {code}: {last.removeprefix('error: ')}")


class _Narration:
    def __init__(self, workers: _Workers, hold: Hold | None) -> None:
        self.area, self._workers, self._hold = LiveArea(), workers, hold
        self._calls, self._killed_at = 0, 0.0

    async def follow(self, events: AsyncIterator[HookContext]) -> RunResult:
        async for event in events:
            if event.event == HookEvent.LLM_REQUEST:
                self.area.doing = f"call {self._calls + 1}"
                if self._calls == CALLS_BEFORE_KILL and not self._killed_at:
                    await self._kill()
            elif event.event == HookEvent.LLM_RESPONSE:
                self._answered(event.data["usage"])
            elif event.event == HookEvent.TOOL_CALL:
                self.area.doing = f"running {event.data['tool']}"
                _say(f"{'':7}{safe_line(brief(event.data['tool'] + ' ' + event.data['arguments']))}")
        result: RunResult = event.data["result"]
        return result

    def _answered(self, usage: Usage) -> None:
        self._calls += 1
        if self._calls == 1:
            _say(ROW.format("call", "worker", "prompt", "read", "written", "paid in full", "output", "cost"))
        if self._killed_at and self._calls == CALLS_BEFORE_KILL + 1:
            gap = time.monotonic() - self._killed_at
            _say(f"  ** Call {self._calls} was answered {gap:.1f} s after the kill.")
        _say_row(self._calls, len(self._workers.started), usage)

    async def _kill(self) -> None:
        while self._hold and not self._hold.reached.is_set():
            await asyncio.sleep(0.02)
        victim = self._workers.started[-1].pid
        self._workers.kill()
        self._killed_at = time.monotonic()
        _say(f"  ** kill -9 {victim}: worker 1 dies in the middle of call {self._calls + 1}.")
        _say(f"  ** Worker 2 (pid {self._workers.start()}) starts, with nothing but Temporal's history.")
        self.area.doing = f"Temporal notices within {HEARTBEAT_TIMEOUT} s, and sends the call to worker 2"


async def demonstrate(
    folder: Path, question: str, *, live: bool, model: str | None, codec: str | None
) -> None:
    root, id = Folder(folder).root, new_id(NAME)
    if not question.strip():
        raise ConfigError("The question is empty")
    with contextlib.ExitStack() as stack:
        if live:
            variables, hold = {}, None
            _say(f"Live: what the agent reads is sent to {infer_provider(model)}, and billed to your key.")
        else:
            emulator = stack.enter_context(Emulator(script, latency=EMULATED_LATENCY))
            # A proxy must not get these requests either.
            variables = emulator.env() | {"NO_PROXY": "*", "no_proxy": "*"}
            hold = emulator.hold(lambda exchange: exchange.prompt.step == CALLS_BEFORE_KILL)
            _say("This runs on the emulator: a script plays the model, and tokens and dollars")
            _say("are emulated. No vendor is called. --live uses the vendor whose key is set.")
        _say(f"\nFolder:   {safe_line(str(root))}\nQuestion: {safe_line(question)}")
        workers = _Workers([str(root), id, model or "", codec or ""], variables)
        stack.callback(workers.close)
        _say(f"Worker 1: pid {workers.start()}\n")
        narration = _Narration(workers, hold)
        client = await connect(codec)
        if client.url(id):
            stack.callback(_say, "The embedded Temporal server stays up. To stop it: warmloop dev --stop")
        with narration.area.shown():
            result = await _see_through(client, id, question, narration, workers)
        _conclude(result, killed=len(workers.started) > 1, live=live)
        _say(f"\nEvery call's hint: {command('inspect', id, codec=codec)}")
        if url := client.url(id):
            _say(f"In the Temporal UI:\n{url}")
    if result.stop_reason != "completed":
        raise typer.Exit(1)


async def _see_through(
    client: Client, id: str, question: str, narration: _Narration, workers: _Workers
) -> RunResult:
    async def run() -> RunResult:
        await client.submit(NAME, question, id=id, task_queue=id)
        return await narration.follow(client.events(id))

    running, dying = asyncio.create_task(run()), asyncio.create_task(workers.died())
    try:
        await asyncio.wait([running, dying], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            return running.result()
        raise dying.result()
    finally:
        dying.cancel()
        if running.cancel():
            # Its queue will never have a worker again, and a cancellation would need one.
            with contextlib.suppress(TemporalError):
                await client.temporal.get_workflow_handle(id).terminate(reason="The demo was stopped")


def _conclude(result: RunResult, *, killed: bool, live: bool) -> None:
    usage = result.usage
    _say_row("all", "", usage)
    if not killed:
        _say("\nThe run ended before there was a call to kill the worker in.")
    elif live:
        _say("\nThe vendor may also bill the call that was cut.")
    answered = result.stop_reason == "completed"
    _say(f"\n{result.output}\n" if answered else f"\nStopped without an answer: {result.detail}\n")
    _say(
        f"{usage.hit_rate:.0%} of the prompt tokens were read from the cache{'' if live else ' (emulated)'}."
    )
    if usage.cost_usd and usage.saved_usd is not None:
        plain = usage.cost_usd + usage.saved_usd
        _say(
            f"It cost {dollars(usage.cost_usd)}, against {dollars(plain)} with no cache: "
            f"a saving of {dollars(usage.saved_usd)} ({usage.saved_usd / plain:.0%})."
        )
