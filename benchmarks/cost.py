"""Bill real conversations' timing under the keep-alive planner and under fixed cache settings.

Only input is counted, in plain input tokens. docs/keep-alive.md has the rules and the trace format.
"""

import argparse
import gzip
import json
import math
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from warmloop.cache.planner import MARGIN_SECONDS, choose_tier, observe, ping_limit
from warmloop.errors import WarmloopError
from warmloop.records.base import explain
from warmloop.records.model import Tier, Traits
from warmloop.records.pauses import Pauses, Wait

READ_PRICES = (0.1, 0.05, 0.025)
FIVE_MINUTES = Tier(seconds=300, write=1.25, renews=True)
ONE_HOUR = Tier(seconds=3600, write=2.0, renews=True)


class Request(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    start_s: float = Field(ge=0, lt=10**10)
    input: int = Field(gt=0, lt=10**10)
    reusable: int = Field(ge=0)
    """The leading tokens that equal the previous request's."""
    output: int = 0
    ends_turn: bool
    """The wait after this request is for a person, not for a tool."""


class Trace(BaseModel):
    requests: list[Request] = Field(min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for index, (before, request) in enumerate(pairwise(self.requests), 1):
            if request.start_s < before.start_s:
                raise ValueError(f"requests.{index} starts before the previous request")
            if request.reusable > min(request.input, before.input):
                raise ValueError(f"requests.{index} reuses more tokens than it or the previous request has")
        return self

    @property
    def part(self) -> str:
        """Split by the first request, so that copies and forks of a conversation fall on one side."""
        first = self.requests[0]
        return "fit" if zlib.crc32(b"%d %d" % (first.input, first.output)) % 3 else "held-out"


Limit = Callable[[Traits, Tier, int, Wait, Pauses], int]


@dataclass(frozen=True)
class Policy:
    tier: Tier | None
    """`None` lets the planner choose."""
    limit: Limit | None = None
    """`None` sends no pings."""


def fixed(*, tool: int, turn: int) -> Limit:
    return lambda traits, tier, tokens, wait, pauses: turn if wait == "turn" else tool


POLICIES = {
    "5m": Policy(FIVE_MINUTES),
    "1h": Policy(ONE_HOUR),
    "5m, 13 pings inside a turn": Policy(FIVE_MINUTES, fixed(tool=13, turn=0)),
    "5m, 6 pings inside a turn, 4 after": Policy(FIVE_MINUTES, fixed(tool=6, turn=4)),
    "default": Policy(FIVE_MINUTES, ping_limit),
    "auto": Policy(None, ping_limit),
    "never expires": Policy(Tier(seconds=sys.maxsize, write=FIVE_MINUTES.write)),
}


@dataclass
class Bill:
    cost: float = 0.0
    """In plain input tokens, pings included."""
    pings: int = 0


def bill_trace(trace: Trace, policy: Policy, read: float) -> Bill:
    """What one conversation costs. The planner learns of a pause only after it has ended."""
    traits = Traits(read=read, tiers=(FIVE_MINUTES, ONE_HOUR))
    bill, pauses, warm, before, tier = Bill(), Pauses(), False, 0, policy.tier or FIVE_MINUTES
    gaps = [after.start_s - before.start_s for before, after in pairwise(trace.requests)]
    for request, gap in zip(trace.requests, [*gaps, math.inf], strict=True):
        # Traces do not mark compactions, so a request that drops most of the one before counts as one.
        if policy.tier is None and (not warm or request.reusable < before / 2):
            chosen = choose_tier(
                traits, request.input, pauses, conversation=True, keep_alive=policy.limit is not None
            )
            warm, tier = warm and chosen == tier, chosen
        cached = request.reusable if warm else 0
        wait: Wait = "turn" if request.ends_turn else "tool"
        interval, pings = tier.seconds - MARGIN_SECONDS, 0
        if policy.limit and gap > interval:
            limit = policy.limit(traits, tier, request.input, wait, pauses)
            pings = sum(n * interval < gap for n in range(1, limit + 1))
        bill.cost += (cached + pings * request.input) * read + (request.input - cached) * tier.write
        bill.pings += pings
        warm, before = gap <= pings * interval + tier.seconds, request.input
        if gap < math.inf:
            pauses = observe(pauses, wait, gap)
    return bill


def load(path: Path) -> list[Trace]:
    """Read one conversation a line, from JSON Lines or its `.gz`."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = list(file)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise WarmloopError(f"cannot read {path} as UTF-8 JSON Lines: {error}") from error
    traces = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                traces.append(Trace.model_validate_json(line))
        except ValidationError as error:
            raise WarmloopError(f"{path}, line {number}: {explain(error)}") from error
    return traces


def measure(traces: list[Trace]) -> dict[str, list[tuple[float, float]]]:
    """Each policy's bill and waste at each read price."""
    if not traces:
        raise WarmloopError("there are no conversations to bill")
    uncached = sum(request.input for trace in traces for request in trace.requests)
    rows: dict[str, list[tuple[float, float]]] = {name: [] for name in POLICIES}
    for read in READ_PRICES:
        bills = {
            name: sum(bill_trace(trace, policy, read).cost for trace in traces) / uncached
            for name, policy in POLICIES.items()
        }
        floor = bills["never expires"]
        if bills["5m"] == floor:
            raise WarmloopError("waste is undefined: no reusable prefix waits longer than five minutes")
        for name, bill in bills.items():
            rows[name].append((bill, (bill - floor) / (bills["5m"] - floor)))
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    parser.add_argument("path", type=Path, help="traces as .jsonl or .jsonl.gz")
    parser.add_argument("--part", choices=["fit", "held-out"], help="bill only this part of the traces")
    args = parser.parse_args(argv)
    try:
        traces = [trace for trace in load(args.path) if args.part in (None, trace.part)]
        rows = measure(traces)
    except WarmloopError as error:
        sys.exit(f"error: {error}")
    print(f"{len(traces):,} conversations, {sum(len(trace.requests) for trace in traces):,} requests")
    print(f"{'bill / waste':<36}" + "".join(f"{f'read {read}':>17}" for read in READ_PRICES))
    for name, row in rows.items():
        print(f"{name:<36}" + "".join(f"{f'{bill:.4f} / {waste:.3f}':>17}" for bill, waste in row))
    summary = ("5m", "1h", "default", "auto")
    print(json.dumps({name: [round(waste, 4) for _, waste in rows[name]] for name in summary}))


if __name__ == "__main__":
    main()
