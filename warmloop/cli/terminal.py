"""The live area at the foot of a terminal, and reading lines without blocking the event loop."""

import asyncio
import contextlib
import os
import select
import sys
import termios
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from warmloop.cli.common import safe, safe_line
from warmloop.cli.inputs import decoded

STDIN = 0
PREVIEW_CHARACTERS = 8_000


def interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


class LiveArea:
    """What is happening now. It is wiped at the end, and a pipe gets none of it."""

    def __init__(self) -> None:
        self.doing, self.text = "starting", ""
        self._spinner = Spinner("dots")
        # The terminal wraps the lines above, so that a command among them can be copied whole.
        self._console = Console(stderr=True, soft_wrap=True, force_terminal=sys.stderr.isatty())
        self._live = Live(console=self._console, transient=True, get_renderable=self._render)

    def _render(self) -> Group:
        width, height = self._console.size
        doing = Text(safe_line(self.doing))
        doing.truncate(width - 3, overflow="ellipsis")
        self._spinner.update(text=doing)
        text = Text(safe(self.text[-PREVIEW_CHARACTERS:]))
        lines = list(text.wrap(self._console, width)) if text else []
        # What has scrolled off the screen could not be wiped after a retry.
        return Group(*lines[-max(height - 3, 1) :], self._spinner)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        # It takes over stdout, to print above itself, so that has to be the terminal too.
        wanted = self._console.is_interactive and sys.stdout.isatty()
        with self._live if wanted else contextlib.nullcontext():
            yield

    async def ask(self, question: str) -> str:
        """Ask on the terminal. What was typed before the question is no answer to it."""
        was_shown = self._live.is_started
        self._live.stop()
        termios.tcflush(STDIN, termios.TCIFLUSH)
        try:
            return (await read_line(question) or "").strip()
        finally:
            if was_shown:
                self._live.start()


async def read_line(prompt: str) -> str | None:
    """`None` at the end of input. A thread could not be cancelled, and epoll refuses regular files."""
    line = bytearray()
    print(prompt, end="", file=sys.stderr, flush=True)
    try:
        while not line.endswith(b"\n"):
            if not select.select([STDIN], [], [], 0)[0]:
                await asyncio.sleep(0.03)
            elif byte := os.read(STDIN, 1):
                line += byte
            else:
                break
    finally:
        if prompt and not line.endswith(b"\n"):
            print(file=sys.stderr)
    return decoded(bytes(line)).rstrip("\r\n") if line else None
