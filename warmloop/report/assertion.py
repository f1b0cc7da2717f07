"""The assertion that `warmloop.testing` offers."""

from collections.abc import Iterable

from warmloop.cache.diagnosis import Cause
from warmloop.client import Client
from warmloop.records.run import RunResult
from warmloop.report import ledger, text


async def assert_cached(
    run: RunResult | str,
    *,
    min_hit_rate: float = 0.0,
    allow: Iterable[str] = (),
    client: Client | None = None,
) -> None:
    """Fail, with the table of calls, unless the run read from the cache and missed only on first writes.

    Args:
        run: A result, or the id of a run or conversation. Its sub-agents count too.
        min_hit_rate: The least share of all prompt tokens that were read, from 0 to 1.
        allow: Other causes that are no failure, such as `compaction`.
    """
    __tracebackhide__ = True
    if not 0 <= min_hit_rate <= 1:
        raise ValueError(f"min_hit_rate is a share from 0 to 1, not {min_hit_rate!r}")
    allowed = {Cause.FIRST_WRITE, *map(Cause, [allow] if isinstance(allow, str) else allow)}
    client = client or await Client.connect()
    found = await ledger.read(client, await client.status(run if isinstance(run, str) else run.id))
    usage = found.usage
    problems = [
        f"{loss.tokens:,} tokens missed the cache: {loss.cause.label}"
        for loss in ledger.losses(found.rows)
        if loss.cause not in allowed
    ]
    if not usage.cache_read_input_tokens:
        problems.append("nothing was read from the cache")
    elif usage.hit_rate < min_hit_rate:
        problems.append(f"the hit rate is {usage.hit_rate:.1%}, below {min_hit_rate:.1%}")
    if problems:
        raise AssertionError("\n".join(["; ".join(problems), "", *text.lines(found)]))
