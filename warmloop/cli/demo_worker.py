"""A worker process of the demo. Its arguments are the folder, the task queue, the model and the codec."""

import os
import sys
import threading
from pathlib import Path

import typer

from warmloop.cli.common import connect, execute
from warmloop.demo.reader import make_agent
from warmloop.worker import serve


def _end_with_the_demo() -> None:
    """The demo holds the other end of standard input, which closes however the demo ends."""
    os.read(0, 1)
    os._exit(0)


async def _serve(folder: str, task_queue: str, model: str, codec: str) -> None:
    agent = make_agent(Path(folder), model or None, task_queue)
    await serve(agent, client=await connect(codec or None), sticky_timeout=1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_demo, daemon=True).start()
    try:
        execute(_serve(*sys.argv[1:]))
    except typer.Exit as ended:
        sys.exit(ended.exit_code)
