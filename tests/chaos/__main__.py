"""`make chaos`: runs under worker kills, a server restart and vendor faults."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from tests.chaos.storm import storm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=200)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--timeout", type=float, default=900, help="seconds")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    counts, problems = asyncio.run(storm(Path(folder), options.runs, options.seed, options.timeout))
print(
    *(f"{name}: {count}" for name, count in counts.items()), *problems, f"{len(problems)} problems", sep="\n"
)
sys.exit(bool(problems))
