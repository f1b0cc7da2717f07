"""The figures and their ratios as Markdown."""

import os
import platform
import subprocess
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

from benchmarks.speed.contenders import CONTENDERS, REQUIREMENTS

Samples = dict[str, dict[str, list[float]]]
"""By contender, then by row."""

ROWS = {
    "worker_cpu": "Worker CPU a step, 50 runs of 10 steps (ms)",
    "rate": "Steps a second, 50 runs of 10 steps",
    "single": "Time a step, one run of 20 steps (ms)",
    "step_50": "Time a step at step 50 (ms)",
    "step_200": "Time a step at step 200 (ms)",
    "step_500": "Time a step at step 500 (ms)",
    "growth": "Step 500 against step 50",
    "slowest": "Slowest step of the long run (ms)",
    "slowest_at": "Which step that was",
    "import": "Import the package (ms)",
    "build": "Import and build an agent (ms)",
    "help": "`warmloop --help` (ms)",
    "server_cpu": "Server CPU a step, 50 runs (ms)",
    "vendor_cpu": "Fake vendor's CPU a step, 50 runs (ms)",
    "long_vendor_cpu": "Fake vendor's CPU a step, long run (ms)",
}
START_ROWS = ("import", "build", "help")
# How many times better than the best peer: with default tools, and with inline tools.
TARGETS = {"worker_cpu": (2.5, 2.5), "rate": (1.5, 2), "single": (2, 2), "step_200": (4, 4)}
TARGETS |= dict.fromkeys(START_ROWS, (2, 2))
MAX_GROWTH = 1.75


def figures(samples: Samples) -> str:
    """Medians, with the least and the greatest sample."""
    rows = [
        [label, *(_cell(found.get(row, [])) for found in samples.values())]
        for row, label in ROWS.items()
        if any(row in found for found in samples.values())
    ]
    return _table(["", *samples], rows)


def ratios(samples: Samples) -> str:
    rows = [row for name in samples if CONTENDERS[name].rivals for row in _ratios(samples, name)]
    return _table(["", "Contender", "Against", "Times better", "Target", "Met"], rows) if rows else ""


def _ratios(samples: Samples, name: str) -> Iterator[list[str]]:
    contender, ours = CONTENDERS[name], samples[name]
    for row, targets in TARGETS.items():
        theirs = "import" if row in START_ROWS else row
        measured = [rival for rival in contender.rivals if theirs in samples.get(rival, ())]
        if row not in ours or not measured:
            continue
        power, target = 1 if row == "rate" else -1, targets[contender.inline]
        ratio, best = min(((median(ours[row]) / median(samples[r][theirs])) ** power, r) for r in measured)
        against = f"importing {best}" if row in START_ROWS else best
        # With a peer left out, the best one may be missing.
        met = "no" if ratio < target else "yes" if len(measured) == len(contender.rivals) else "unknown"
        yield [ROWS[row], name, against, f"{ratio:.2f}x", f"{target}x", met]
    if "growth" in ours:
        growth = median(ours["growth"])
        met = "yes" if growth <= MAX_GROWTH else "no"
        yield [ROWS["growth"], name, "itself", f"{growth:.2f}x as long", f"at most {MAX_GROWTH}x", met]


def machine(temporal: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    server = subprocess.run(
        [temporal, "--version"], capture_output=True, text=True, check=True
    ).stdout.strip()
    peers = (
        pin.replace("==", " ")
        for pins in sorted(REQUIREMENTS.iterdir())
        for pin in pins.read_text().splitlines()
        if pin.startswith(("pydantic-ai-slim=", "openai-agents="))
    )
    return (
        f"{cpu}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, load {os.getloadavg()[0]:.1f} at the start. "
        f"Python {platform.python_version()}, {server}, temporalio {version('temporalio')}, "
        f"{', '.join(peers)}."
    )


def _cell(values: Sequence[float]) -> str:
    if not values:
        return ""
    middle = median(values)
    digits = 2 if middle < 10 else 1 if middle < 100 else 0
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{middle:.{digits}f}{spread}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
