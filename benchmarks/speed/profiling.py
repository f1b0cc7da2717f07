"""py-spy on a worker. Unlike cProfile, it sees the threads that run workflow tasks."""

import contextlib
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator

from benchmarks.speed.contenders import CACHE, Failed, installed

TOP = 30


@contextlib.contextmanager
def sampled(pid: int, name: str) -> Iterator[None]:
    """Samples the thread that holds the interpreter's lock, so Temporal's Rust core is not seen."""
    stacks = CACHE / f"{name}.folded"
    command = [installed("py-spy") / "py-spy", "record", "--pid", str(pid), "--output", stacks]
    command += ["--format", "raw", "--function", "--gil", "--nonblocking", "--rate", "250"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as spy:
        try:
            spy.stdout.readline()  # It has attached.
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            _, errors = spy.communicate()
    if spy.returncode:
        raise Failed(f"py-spy failed. It needs the right to trace another process: {errors}")
    print(f"\n{name}: stacks for speedscope are in {stacks}\n{_summary(stacks.read_text())}", file=sys.stderr)


def _summary(folded: str) -> str:
    own, within = Counter[str](), Counter[str]()
    for line in folded.splitlines():
        stack, _, count = line.rpartition(" ")
        frames = stack.split(";")
        own[frames[-1]] += int(count)
        within.update(dict.fromkeys((frame for frame in frames if "(warmloop/" in frame), int(count)))
    total, lines = own.total(), []
    for title, counts in (("In the function itself", own), ("In or under warmloop's functions", within)):
        lines.append(f"{title}, of {total} samples:")
        lines += [f"{count / total:7.1%}  {frame}" for frame, count in counts.most_common(TOP)]
    return "\n".join(lines)
