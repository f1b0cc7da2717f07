"""A fresh server, vendor and worker, and checked runs on them."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from temporalio.client import Client, WorkflowFailureError

from benchmarks.speed import workload
from benchmarks.speed.contenders import ROOT, Contender, Failed
from warmloop import server
from warmloop.records import names

# The peers store the transcript at every step, and would be terminated at 50 MB, short of step 200.
SETTINGS = (*server.SETTINGS, *(f"limit.historySize.{level}={2**30}" for level in ("warn", "error")))

TIMEOUT = 600


@dataclass(frozen=True)
class Batch:
    seconds: float
    cpu: dict[str, float]
    """Seconds of user and system time, by process."""
    arrivals: list[float]
    """When each of the first run's model calls reached the vendor."""


@dataclass(frozen=True)
class Stage:
    contender: Contender
    client: Client
    vendor_url: str
    processes: dict[str, psutil.Process]
    log: Path

    async def batch(self, runs: int, steps: int) -> Batch:
        """Start these many runs at once, and check every one."""
        ids = [uuid.uuid4().hex[:12] for _ in range(runs)]
        before, started = self._cpu(), time.perf_counter()
        outputs = await self._watched(asyncio.gather(*(self._run(id, steps) for id in ids)))
        seconds, after = time.perf_counter() - started, self._cpu()
        async with aiohttp.request("GET", f"{self.vendor_url}/arrivals") as response:
            arrivals = await response.json()
        expected = workload.answer(steps), 0 if self.contender.worker == "floor" else steps + 1
        for id, output in zip(ids, outputs, strict=True):
            if (found := (output, len(arrivals.get(id, ())))) != expected:
                raise self._failed(f"gave this output and count of model calls: {found}, not {expected}")
        return Batch(seconds, {name: after[name] - before[name] for name in after}, arrivals.get(ids[0], []))

    async def _run(self, id: str, steps: int) -> Any:
        prompt, options = workload.prompt(id, steps), {"id": id, "task_queue": workload.QUEUE}
        if self.contender.worker == "ours":
            submission = {"agent": workload.QUEUE, "prompt": prompt}
            return (await self.client.execute_workflow(names.RUN, submission, **options))["output"]
        argument = steps if self.contender.worker == "floor" else prompt
        return await self.client.execute_workflow("Run", argument, **options)

    async def _watched(self, runs: asyncio.Future[list[Any]]) -> list[Any]:
        deadline = time.monotonic() + TIMEOUT
        while not (await asyncio.wait([runs], timeout=1))[0]:
            if self.processes["worker"].status() == psutil.STATUS_ZOMBIE:
                raise self._failed("lost its worker")
            if time.monotonic() > deadline:
                raise self._failed(f"did not finish in {TIMEOUT} s")
        try:
            return runs.result()
        except WorkflowFailureError as error:
            raise self._failed(f"failed: {error.cause}") from None

    def _cpu(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self.processes.items()}

    def _failed(self, what: str) -> Failed:
        return Failed(f"{self.contender.name} {what}. Its log ends:\n{self.log.read_text()[-3_000:]}")


def environment(folder: Path, **variables: str) -> dict[str, str]:
    """None of the user's keys, profiles or proxies."""
    return {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}


@contextlib.contextmanager
def _program(python: Path | str, module: str, *arguments: str, **options: Any) -> Iterator[int]:
    command = [python, "-m", f"benchmarks.speed.{module}", *arguments]
    with subprocess.Popen(command, cwd=ROOT, **options) as process:
        try:
            yield process.pid
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def staged(contender: Contender, provider: str) -> AsyncIterator[Stage]:
    """`provider` is the protocol that warmloop speaks."""
    python = contender.python()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        temporal = await server.start(folder, server.free_port(), server.free_port(), SETTINGS)
        stack.callback(os.kill, temporal.pid, signal.SIGKILL)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1_024))
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        vendor = stack.enter_context(
            _program(sys.executable, "vendor", str(descriptor), pass_fds=[descriptor])
        )
        variables = environment(
            folder,
            TEMPORAL_ADDRESS=temporal.address,
            ANTHROPIC_BASE_URL=url,
            ANTHROPIC_API_KEY="made-up-key",
            OPENAI_BASE_URL=f"{url}/v1",
            OPENAI_API_KEY="made-up-key",
            OPENAI_AGENTS_DISABLE_TRACING="1",
        )
        log = stack.enter_context((folder / "worker.log").open("wb"))
        arguments = f"workers.{contender.worker}", "inline" if contender.inline else "activities", provider
        worker = stack.enter_context(_program(python, *arguments, env=variables, stdout=log, stderr=log))
        pids = {"worker": worker, "server": temporal.pid, "vendor": vendor}
        processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        yield Stage(contender, await Client.connect(temporal.address), url, processes, Path(log.name))
