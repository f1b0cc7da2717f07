"""Times what else users call, on the emulator: `python -m benchmarks.features`."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import psutil
import structlog

from warmloop import Agent, AgentConfig, Client, Media, server, tool
from warmloop.providers import PROVIDERS, calling, make_provider
from warmloop.providers.base import Request
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Message
from warmloop.records.model import Settings
from warmloop.testing import Call, Emulator, Prompt, Say

SYSTEM = "Look the record up before you answer, and quote its id.\n" * 290
MODELS = {"azure": "gpt-5.6-sol", "openai-compatible": "local"}


async def fetch(n: int) -> str:
    """Fetch a record."""
    return os.urandom(1_000).hex()


config = AgentConfig(provider="anthropic", system_prompt=SYSTEM)
agent = Agent("features", config=config, tools=[fetch])


def script(prompt: Prompt) -> Say | str:
    asked = prompt.messages[0].text
    return (
        Say(calls=[Call("fetch", {"n": prompt.step})])
        if asked.isdigit() and prompt.step < int(asked)
        else "Done."
    )


def emulate(variables: "multiprocessing.Queue[dict[str, str]]") -> None:
    with Emulator(script, window=10**7, keep_bodies=False) as emulator:
        variables.put(emulator.env())
        signal.pause()


def row(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


async def median(
    work: Callable[[], Awaitable[object]], clock: Callable[[], float] = time.perf_counter
) -> float:
    """In milliseconds, of seven tries after a first."""
    times = []
    for _ in range(8):
        began = clock()
        await work()
        times.append(clock() - began)
    return statistics.median(times[1:]) * 1_000


@contextlib.asynccontextmanager
async def workers(count: int, folder: Path) -> AsyncIterator[list[psutil.Process]]:
    command = [sys.executable, "-m", "warmloop", "worker", "benchmarks.features:agent"]
    logs = [folder / f"worker-{count}-{index}.log" for index in range(count)]
    with contextlib.ExitStack() as stack:
        running = [
            stack.enter_context(subprocess.Popen(command, stderr=stack.enter_context(log.open("w"))))
            for log in logs
        ]
        for process in running:
            stack.callback(process.terminate)
        async with asyncio.timeout(60):
            while not all("worker_started" in log.read_text() for log in logs):
                await asyncio.sleep(0.1)
        yield [psutil.Process(process.pid) for process in running]


async def providers() -> None:
    for name in PROVIDERS:
        provider, figures = make_provider(name), []
        settings = Settings(
            provider=name, model=MODELS.get(name, provider.default_model), max_output_tokens=999
        )
        for count in (15, 501):
            roles = ("user", "assistant")
            messages = [Message(role=roles[n % 2], content=(await fetch(n),)) for n in range(count)]
            request = Request(settings=settings, system=SYSTEM, messages=messages)
            hint = PromptCacheHint(
                prefix_key="0" * 64, breakpoints=("system", f"message:{count - 1}"), ttl_seconds=None
            )

            async def call(provider=provider, request=request, hint=hint) -> object:
                return [event async for event in calling.events(provider, request, hint)]

            figures.append(f"{await median(call, time.process_time):.1f}")
        await provider.aclose()
        row(f"CPU of a call on `{name}`, with 30 KB and 1 MB of transcript", f"{' and '.join(figures)} ms")


async def in_process() -> None:
    async def stream() -> object:
        return [event async for event in agent.stream("10")]

    many = Agent("many", config=config, tools=[fetch, *(tool(name=f"tool_{n}")(fetch) for n in range(199))])
    pdf = Media.from_bytes(b"%PDF-1.7\n" + os.urandom(5_000_000), "application/pdf")
    row("`agent.run()`, one call", f"{await median(lambda: agent.run('0')):.0f} ms")
    row("`agent.run()`, ten steps", f"{await median(lambda: agent.run('10')):.0f} ms")
    row("`agent.stream()`, ten steps", f"{await median(stream):.0f} ms")
    row("`agent.run()`, ten steps with 200 tools", f"{await median(lambda: many.run('10')):.0f} ms")
    row("`agent.run()`, one call with a 5 MB PDF", f"{await median(lambda: agent.run(['Read', pdf])):.0f} ms")


async def remote(client: Client, folder: Path) -> None:
    async def run(_: int) -> object:
        return await client.result(await client.submit(agent.name, "10"))

    for count in (1, 4):
        async with workers(count, folder):
            await asyncio.gather(*map(run, range(8)))
            began = time.perf_counter()
            await asyncio.gather(*map(run, range(50)))
            row(
                f"50 runs of ten steps on {count} worker{'s' * (count > 1)}",
                f"{time.perf_counter() - began:.1f} s",
            )

    async with workers(1, folder) as (worker,):
        chat = client.conversation(agent.name)
        row("A conversation's turn", f"{await median(lambda: chat.send('Hello')):.0f} ms")
        before, began = worker.memory_info().rss, time.perf_counter()
        for _ in range(50):
            await asyncio.gather(*(client.conversation(agent.name).send("Hello") for _ in range(20)))
        seconds, after = time.perf_counter() - began, worker.memory_info().rss
        row(
            "Opening 1,000 conversations",
            f"{seconds:.0f} s; the worker grows from {before / 1e6:.0f} to {after / 1e6:.0f} MB",
        )
        row("A turn with those open", f"{await median(lambda: chat.send('Hello')):.0f} ms")


async def main(folder: Path) -> None:
    print("| What | Result |\n|---|---|")
    await server.find_binary()
    began = time.perf_counter()
    temporal = await server.start(folder, server.free_port(), server.free_port())
    try:
        row("Starting the embedded server on a new database", f"{time.perf_counter() - began:.1f} s")
        os.environ["TEMPORAL_ADDRESS"] = temporal.address
        await providers()
        await in_process()
        await remote(await Client.connect(), folder)
    finally:
        os.kill(temporal.pid, signal.SIGKILL)


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    given: "multiprocessing.Queue[dict[str, str]]" = multiprocessing.Queue()
    multiprocessing.Process(target=emulate, args=[given], daemon=True).start()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        # None of the user's own keys, profiles or data.
        kept = {
            name: os.environ[name] for name in ("PATH", "HOME", "WARMLOOP_TEMPORAL_BIN") if name in os.environ
        }
        os.environ.clear()
        os.environ.update(
            kept | given.get(), WARMLOOP_HOME=temporary, TEMPORAL_CONFIG_FILE=f"{temporary}/none.toml"
        )
        asyncio.run(main(Path(temporary)))
