"""Running the command: as a process, on a terminal, or in this process where that tells as much."""

import fcntl
import os
import pty
import re
import select
import subprocess
import sys
import termios
import time

from typer.testing import CliRunner

from tests.support.processes import ROOT
from warmloop.cli import app

APP = "tests.cli.apps:agent"
COMMAND = [sys.executable, "-m", "warmloop"]
PATIENCE = 60


def invoke(*arguments, code=0, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def error_of(*arguments, input=None):
    """The one line of a command that fails."""
    result = invoke(*arguments, code=1, input=input)
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and not result.stdout
    return line


class Process:
    """The real command. What it prints gathers in `out` and `err`, or all in `err` on a terminal."""

    def __init__(self, *arguments, terminal=False, cwd=ROOT, **variables):
        self.out = self.err = ""
        self._seen = 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        if terminal:
            self._terminal, theirs = pty.openpty()
            streams = dict.fromkeys(streams, theirs)
            streams["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        self.child = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"TERM": "xterm"} | variables,
            start_new_session=True,
            **streams,
        )
        if terminal:
            os.close(theirs)
            self._keyboard, self._open = self._terminal, {self._terminal: "err"}
        else:
            self._terminal, self._keyboard = None, self.child.stdin.fileno()
            self._open = {self.child.stdout.fileno(): "out", self.child.stderr.fileno(): "err"}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self.child:
            self.child.kill()
        if self._terminal:
            os.close(self._terminal)

    def _read(self, deadline):
        assert time.monotonic() < deadline, self.out + self.err
        for descriptor in select.select(list(self._open), [], [], 0.1)[0]:
            try:
                data = os.read(descriptor, 65_536)
            except OSError:  # How a terminal ends.
                data = b""
            name = self._open[descriptor] if data else self._open.pop(descriptor)
            setattr(self, name, getattr(self, name) + data.decode(errors="replace"))

    def expect(self, pattern, *, stdout=False):
        """Wait for a pattern. On standard error it must follow the one before."""
        deadline, wanted = time.monotonic() + PATIENCE, re.compile(pattern)
        while not (found := wanted.search(self.out) if stdout else wanted.search(self.err, self._seen)):
            assert self._open, self.out + self.err
            self._read(deadline)
        self._seen = self._seen if stdout else found.end()
        return found

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def wait(self):
        """End its input, and give its exit code."""
        if self.child.stdin:
            self.child.stdin.close()
        deadline = time.monotonic() + PATIENCE
        while self._open:
            self._read(deadline)
        assert "Traceback" not in self.err
        return self.child.wait(PATIENCE)
