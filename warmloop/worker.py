"""Serving agents: in a worker of their own, or as a plugin in an existing one."""

import asyncio
import contextlib
import dataclasses
import gc
import signal
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from warmloop.activities.model import ModelActivity
from warmloop.activities.sessions import SessionActivities
from warmloop.activities.tools import ToolActivity
from warmloop.activities.transcripts import DEFAULT_CACHE_BYTES, Transcripts
from warmloop.agent import Agent
from warmloop.client import Client
from warmloop.errors import ServerUnavailable
from warmloop.hosting import HostedAgent, family
from warmloop.logs import logger
from warmloop.records.base import Record
from warmloop.workflows.conversation import Conversation
from warmloop.workflows.prefix import Prefix
from warmloop.workflows.run import Run

STICKY_TIMEOUT = 2
SHUTDOWN_GRACE = 120
MAX_ACTIVITIES = 200
GC_THRESHOLD = 20_000

# A provider or a tool server may serve several agents, and is closed with the last of their workers.
_users: Counter[int] = Counter()
# Workflow tasks are short and never block, so more threads would only contend for the interpreter.
_workflow_thread = ThreadPoolExecutor(1, "warmloop-workflows")


class WarmloopPlugin(SimplePlugin):
    """Adds these agents and their sub-agents to a Temporal worker. With none, it serves a `Replayer`."""

    def __init__(
        self, *agents: Agent, cache_bytes: int = DEFAULT_CACHE_BYTES, prefix_queue: str | None = None
    ) -> None:
        """
        Args:
            cache_bytes: The most that is kept of transcripts, which can always be read again from history.
            prefix_queue: Where runs that share a prefix meet. By default their own task queue.
        """
        self.agents = {name: HostedAgent(agent) for name, agent in family(agents).items()}
        self.transcripts = Transcripts(cache_bytes)
        self.model = ModelActivity(self.agents, self.transcripts, prefix_queue)
        small = SessionActivities(self.agents, self.transcripts)
        _build_schemas(Record)
        super().__init__(
            "warmloop",
            workflows=[Run, Conversation, Prefix],
            activities=[
                *(self.model.call, self.model.ping, ToolActivity(self.agents, self.transcripts).run),
                *(small.pin, small.context, small.announce, small.checkpoint),
                *(small.restore, small.import_page, small.delete_cache),
            ],
            workflow_runner=_passing_through,
            run_context=self._open,
        )

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        held = [id(resource) for agent in self.agents.values() for resource in agent.resources()]
        _users.update(held)
        try:
            yield
        finally:
            _users.subtract(held)
            for agent in self.agents.values():
                for resource in agent.resources():
                    if _users[id(resource)] <= 0:
                        del _users[id(resource)]
                        await resource.aclose()


def _passing_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """The sandbox stays on. It only need not import warmloop anew for each run."""
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return dataclasses.replace(runner, restrictions=runner.restrictions.with_passthrough_modules("warmloop"))


def _build_schemas(kind: type[Record]) -> None:
    """They are built lazily to keep imports quick, but a workflow task is no place to do it."""
    kind.model_rebuild()
    for subclass in kind.__subclasses__():
        _build_schemas(subclass)


def make_worker(
    client: Client,
    plugin: WarmloopPlugin,
    task_queue: str,
    *,
    sticky_timeout: float = STICKY_TIMEOUT,
    shutdown_grace: float = SHUTDOWN_GRACE,
    **options: Any,
) -> Worker:
    """A Temporal worker tuned for quick recovery. `options` are `temporalio.worker.Worker`'s own."""
    heartbeat = min(agent.agent.config.limits.heartbeat_timeout for agent in plugin.agents.values())
    defaults: dict[str, Any] = {
        "sticky_queue_schedule_to_start_timeout": timedelta(seconds=sticky_timeout),
        "graceful_shutdown_timeout": timedelta(seconds=shutdown_grace),
        # At the SDK's 80%, a busy moment would pass for a dead worker.
        "max_heartbeat_throttle_interval": timedelta(seconds=heartbeat / 2),
        "max_concurrent_activities": MAX_ACTIVITIES,
        "workflow_task_executor": _workflow_thread,
        # The default hashes every loaded module, which slows each start.
        "build_id": "warmloop",
    }
    try:
        return Worker(client.temporal, task_queue=task_queue, plugins=[plugin], **defaults | options)
    except RuntimeError as error:
        raise ServerUnavailable(f"The worker for {task_queue} could not start: {error}") from None


async def serve(
    *agents: Agent, client: Client | None = None, cache_bytes: int = DEFAULT_CACHE_BYTES, **options: Any
) -> None:
    """Serve each agent's task queue until SIGTERM or SIGINT, then let calls in flight finish.

    It is meant to have the process to itself: it takes those signals and tunes the garbage collector.
    """
    queues: dict[str, list[Agent]] = {}
    for agent in agents:
        queues.setdefault(agent.task_queue, []).append(agent)
    plugins = {
        queue: WarmloopPlugin(*group, cache_bytes=cache_bytes // len(queues))
        for queue, group in queues.items()
    }
    client = client or await Client.connect()
    await client.check_namespace()
    workers = [make_worker(client, plugin, queue, **options) for queue, plugin in plugins.items()]
    # The SDKs' and schemas' objects live for ever, and each full collection would walk them again.
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    running = [asyncio.create_task(worker.run()) for worker in workers]
    stop = asyncio.create_task(_signalled((signal.SIGTERM, signal.SIGINT)))
    logger().info(
        "warmloop.worker_started", task_queues=list(queues), agents=[agent.name for agent in agents]
    )
    try:
        await asyncio.wait([stop, *running], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stop.cancel()
        logger().info("warmloop.worker_stopping")
        await asyncio.gather(*(worker.shutdown() for worker in workers))
        await asyncio.gather(*running)


async def _signalled(signals: Sequence[signal.Signals]) -> None:
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    for number in signals:
        loop.add_signal_handler(number, arrived.set)
    try:
        await arrived.wait()
    finally:
        # A second signal ends the process at once.
        for number in signals:
            loop.remove_signal_handler(number)
