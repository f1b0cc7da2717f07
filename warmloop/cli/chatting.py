"""The loop of `warmloop chat`."""

import asyncio
import contextlib
import signal
from typing import Any

import typer

from warmloop import local
from warmloop.agent import Agent
from warmloop.cli import watching
from warmloop.cli.common import INTERRUPTED, command, connect, note
from warmloop.cli.terminal import interactive, read_line
from warmloop.cli.watching import Watcher
from warmloop.client import Client, RunStatus, no_worker
from warmloop.conversations import Conversation
from warmloop.errors import Rejected, RunFailed, WarmloopError
from warmloop.records.plan import Budget
from warmloop.records.run import RunResult


async def in_process(agent: Agent, target: str, options: dict[str, Any], codec: str | None) -> None:
    client = await connect(codec)
    await watching.say_if_not_ours(client, await _rejoined(client, agent.name, options), codec)
    async with agent.conversation(client=client, **options) as chat:
        watcher = Watcher(client, chat.id, codec, target)
        with local.listening(agent, chat.id, watcher.show):
            await _talk(chat, watcher, command("chat", target, id=chat.id, codec=codec))


async def remote(name: str, task_queue: str | None, options: dict[str, Any], codec: str | None) -> None:
    client = await connect(codec)
    if found := await _rejoined(client, name, options):
        await watching.say_if_unserved(client, found, codec)
    elif not await client.is_polled(task_queue or name):
        note(no_worker(task_queue or name))
    chat = client.conversation(name, task_queue=found.task_queue if found else task_queue, **options)
    await _talk(chat, Watcher(client, chat.id, codec), command("chat", name, id=chat.id, codec=codec))


async def _rejoined(client: Client, name: str, options: dict[str, Any]) -> RunStatus | None:
    found = await local.existing(client, options["id"])
    if found and (not found.conversation or found.agent not in (name, "")):
        raise Rejected(f"The id {found.id} belongs to no conversation of agent {name}")
    if found and (options["snapshot"] or options["key_salt"] or options["budget"] != Budget()):
        note(f"Conversation {found.id} exists already, and keeps its own transcript, salt and budget.")
    return found


async def _talk(chat: Conversation, watcher: Watcher, rejoin: str) -> None:
    person, begun = interactive(), False
    note(f"conversation {chat.id}" + ("  Ctrl-C interrupts a turn, and Ctrl-D leaves." if person else ""))
    try:
        while (line := await read_line("> " if person else "")) is not None:
            if not line.strip():
                continue
            begun = True
            try:
                async with watcher.watching():
                    result = await _turn(chat, line)
            except RunFailed as error:
                watcher.say_failed(error)
                result = None
            # A script's later lines assume that the earlier ones were answered.
            if not (result and watching.show_result(result)) and not person:
                raise typer.Exit(INTERRUPTED if result and result.stop_reason == "cancelled" else 1)
    finally:
        if begun:
            note(f"To rejoin: {rejoin}")


async def _turn(chat: Conversation, line: str) -> RunResult:
    """The first Ctrl-C interrupts the turn, and a second one leaves."""
    loop, pressed = asyncio.get_running_loop(), asyncio.Event()

    def on_ctrl_c(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        loop.call_soon_threadsafe(pressed.set)

    async def interrupt() -> None:
        await pressed.wait()
        note("Interrupting the turn. Ctrl-C again leaves.")
        # Again and again, as the turn may not have begun.
        while True:
            with contextlib.suppress(WarmloopError):
                await chat.interrupt()
            await asyncio.sleep(1)

    usual = signal.signal(signal.SIGINT, on_ctrl_c)
    interrupting = asyncio.create_task(interrupt())
    try:
        return await chat.send(line)
    finally:
        interrupting.cancel()
        signal.signal(signal.SIGINT, usual)
