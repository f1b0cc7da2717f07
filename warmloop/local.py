"""Serving a run in the process that asked for it.

Each run has a task queue of its own. So this process takes nobody else's work, its hooks see every event,
and joining one run revives no other.
"""

import asyncio
import contextlib
import functools
import socket
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from warmloop import server
from warmloop.activities.events import approval_data
from warmloop.agent import Agent, Prompt, RunOptions, StartOptions
from warmloop.client import Client, RunStatus
from warmloop.conversations import Conversation
from warmloop.errors import Rejected, RunNotFound, WarmloopError
from warmloop.hooks import HookContext, HookEvent
from warmloop.hosting import family
from warmloop.records import names
from warmloop.records.base import digest
from warmloop.records.run import RunResult
from warmloop.submissions import new_id, pack_start, start
from warmloop.worker import WarmloopPlugin, make_worker

PRIVATE = ".private."
CANCEL_TIMEOUT = 10


def _program() -> str:
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", None)
    return f"{socket.gethostname()} {Path.cwd()} {Path(script).resolve() if script else ''}"


@dataclass
class _Host:
    """What an agent's concurrent runs in one event loop share."""

    client: Client
    plugin: WarmloopPlugin
    closing: contextlib.AsyncExitStack


@dataclass
class _Slot:
    host: _Host | None = None
    users: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


_slots: dict[tuple[object, ...], _Slot] = {}


@contextlib.asynccontextmanager
async def _hosting(agent: Agent, client: Client | None) -> AsyncIterator[_Host]:
    key = (asyncio.get_running_loop(), agent, client)
    slot = _slots.setdefault(key, _Slot())
    slot.users += 1
    try:
        async with slot.lock:
            if slot.host is None:
                queue = f"{agent.name}.prefixes.{digest(_program())[:12]}"
                # First, so that a missing key is reported before a server is started.
                plugin = WarmloopPlugin(agent, prefix_queue=queue)
                client = client or await Client.connect()
                await client.check_namespace()
                slot.host = _Host(client, plugin, contextlib.AsyncExitStack())
                await slot.host.closing.enter_async_context(_working(slot.host, queue))
        yield slot.host
    finally:
        slot.users -= 1
        if not slot.users:
            del _slots[key]
            if slot.host:
                await slot.host.closing.aclose()


@contextlib.asynccontextmanager
async def _working(host: _Host, task_queue: str) -> AsyncIterator[asyncio.Task[None]]:
    """Not `async with worker`, which never returns once `asyncio.run` has cancelled every task."""
    worker = make_worker(host.client, host.plugin, task_queue, shutdown_grace=0)
    working = asyncio.create_task(worker.run())
    try:
        yield working
    finally:
        stopping = asyncio.create_task(worker.shutdown())
        while not (await asyncio.wait([working], timeout=0.1))[0]:
            if working.cancelling():
                working.cancel()  # Its pollers are gone, so it would wait for them for ever.
        stopping.cancel()
        if not working.cancelled():
            working.result()


@contextlib.asynccontextmanager
async def _serving(
    host: _Host, task_queue: str, stop: Callable[[], Awaitable[object]]
) -> AsyncIterator[None]:
    """Serve a run while the block lasts, and `stop` it if the block is cancelled."""
    if PRIVATE not in task_queue:
        # It belongs to its workers, and is only waited for.
        await host.client.warn_if_unserved(task_queue)
        yield
        return
    caller, inside = asyncio.current_task(), True

    def interrupt(working: asyncio.Task[None]) -> None:
        if caller and inside and not working.cancelled():
            caller.cancel()  # The worker has failed, and its error takes this one's place.

    async def stop_quietly() -> None:
        with contextlib.suppress(WarmloopError):
            await stop()

    async with _working(host, task_queue) as working:
        working.add_done_callback(interrupt)
        try:
            yield
        except asyncio.CancelledError:
            # The worker stays until the run has recorded where it stopped, unless it is gone itself.
            inside, stopping = False, asyncio.create_task(stop_quietly())
            await asyncio.wait(
                [stopping], timeout=1 if working.done() or working.cancelling() else CANCEL_TIMEOUT
            )
            stopping.cancel()
            raise
        finally:
            inside = False


async def existing(client: Client, id: str | None) -> RunStatus | None:
    try:
        return await client.status(id) if id else None
    except RunNotFound:
        return None


async def _queue_for(host: _Host, agent: Agent, id: str) -> tuple[str, bool]:
    """The run's task queue, and whether the run is open already."""
    found = await existing(host.client, id)
    if found and found.agent not in (agent.name, ""):
        raise Rejected(f"The id {id} belongs to a run of agent {found.agent}")
    if found:
        return found.task_queue, found.status == "running"
    return f"{agent.name}{PRIVATE}{digest(id)[:12]}", False


@contextlib.asynccontextmanager
async def _claimed_id(client: Client, agent: Agent, request: str) -> AsyncIterator[str]:
    """The id of an open run that a killed twin of this call left behind, or else a new one.

    A run's file is locked for as long as its process lives, so a twin that is alive is never joined.
    """
    folder = server.home() / "runs"
    folder.mkdir(exist_ok=True)
    temporal = client.temporal
    twins = digest(_program(), temporal.service_client.config.target_host, temporal.namespace, request)
    for path in folder.glob(f"{twins}.*"):
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(_claim(path))
            except Timeout:
                continue
            id = path.name.removeprefix(f"{twins}.")
            if (found := await existing(client, id)) and found.status == "running":
                yield id
                return
    id = new_id(agent.name)
    with _claim(folder / f"{twins}.{id}"):
        yield id


@contextlib.contextmanager
def _claim(path: Path) -> Iterator[None]:
    with FileLock(path, blocking=False):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


async def run(
    agent: Agent,
    prompt: Prompt,
    client: Client | None,
    options: RunOptions,
    started: Callable[[str], None] | None = None,
) -> RunResult:
    id = options.pop("id", None)
    packed = pack_start(agent.name, prompt or "", **options)  # type: ignore[misc]
    async with _hosting(agent, client) as host, contextlib.AsyncExitStack() as stack:
        if not id:
            asked = packed.input.model_dump_json(exclude={"state": {"key"}})
            id = await stack.enter_async_context(_claimed_id(host.client, agent, asked))
        if started:
            started(id)
        begin = functools.partial(start, host.client.temporal, names.RUN, packed, id)
        return await _see_through(host, agent, id, begin)


async def resume(agent: Agent, id: str, client: Client | None) -> RunResult:
    async with _hosting(agent, client) as host:
        if (await host.client.status(id)).conversation:
            async with conversation(agent, client, {"id": id}) as chat:
                await host.client.resume(id)
                return await chat.resume()
        return await _see_through(host, agent, id, lambda _: host.client.resume(id))


async def _see_through(
    host: _Host, agent: Agent, id: str, begin: Callable[[str], Awaitable[object]]
) -> RunResult:
    queue, rejoined = await _queue_for(host, agent, id)

    async def cancel() -> None:
        await host.client.cancel(id)
        host.plugin.model.stop_calls(id)
        await host.client.result(id)

    async with _serving(host, queue, cancel):
        await begin(queue)
        # The process that was told of a waiting approval is gone, and this one has to know.
        for pending in await host.client.pending(id) if rejoined and PRIVATE in queue else ():
            data = approval_data(pending)
            await agent.hooks.fire(HookContext(HookEvent.APPROVAL, pending.run_id, agent.name, 0, data=data))
        return await host.client.result(id, agent.output_type)


@contextlib.asynccontextmanager
async def conversation(
    agent: Agent, client: Client | None, options: StartOptions
) -> AsyncIterator[Conversation]:
    id = options["id"] = options.get("id") or new_id(agent.name)
    async with _hosting(agent, client) as host:
        queue, _ = await _queue_for(host, agent, id)
        chat = host.client.conversation(
            agent.name, task_queue=queue, output_type=agent.output_type, **options
        )
        async with _serving(host, queue, chat.interrupt):
            yield chat


async def stream(
    agent: Agent, prompt: Prompt, client: Client | None, options: RunOptions
) -> AsyncGenerator[HookContext, None]:
    queue: asyncio.Queue[HookContext | None] = asyncio.Queue()
    with contextlib.ExitStack() as stack:

        def started(id: str) -> None:
            stack.enter_context(listening(agent, id, queue.put_nowait))

        running = asyncio.create_task(run(agent, prompt, client, options, started))
        running.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                yield event
            result = running.result()
            yield HookContext(HookEvent.RESULT, result.id, agent.name, result.steps, data={"result": result})
        finally:
            running.cancel()
            await asyncio.wait([running])


@contextlib.contextmanager
def listening(agent: Agent, id: str, listener: Callable[[HookContext], None]) -> Iterator[None]:
    """One run's events, and its sub-agents' approvals, without which it would wait unseen."""

    def relay(context: HookContext) -> None:
        below = context.event == HookEvent.APPROVAL and context.run_id.startswith(f"{id}~")
        if context.run_id == id or below:
            listener(context)

    with contextlib.ExitStack() as stack:
        for member in family([agent]).values():
            for event in HookEvent:
                stack.callback(member.hooks.on(event, relay))
        yield
