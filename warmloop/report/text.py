"""A ledger as lines of plain text. A table library would take seconds over a long run."""

from collections.abc import Iterator, Sequence

from warmloop.cache.diagnosis import duration
from warmloop.records.usage import Usage, dollars
from warmloop.report.ledger import Ledger, Loss, Row, losses

HEADINGS = ("#", "Call", "Gap", "Key", "Breakpoints", "TTL", "Read", "Written", "Uncached", "Cost", "Cause")
NUMERIC = {"#", "Gap", "Read", "Written", "Uncached", "Cost", "Calls", "Tokens", "Runs", "Hit rate", "Saving"}


def printable(text: str) -> str:
    """One line, with whatever a terminal would act on, or a reader would not see, spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [headings, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if heading in NUMERIC else str.ljust for heading in headings]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)).rstrip()
        for line in lines
    ]


def call_name(ledger: Ledger, row: Row) -> str:
    """A sub-agent's run is named by the rest of its id."""
    call, below = row.call, row.run.workflow_id.removeprefix(ledger.status.id)
    return f"{below} {f'step {call.step}' if call.purpose == 'step' else call.purpose}".lstrip()


def cells(ledger: Ledger, index: int) -> list[str]:
    """One call's value under each heading but the last."""
    row = ledger.rows[index]
    hint, usage = row.call.cache, row.result and row.result.usage
    lifetime = row.result.cache.lifetime_seconds if row.result else hint and hint.ttl_seconds
    counts = (
        (usage.cache_read_input_tokens, usage.cache_creation_input_tokens, usage.uncached_input_tokens)
        if usage
        else ()
    )
    return [
        str(index),
        call_name(ledger, row),
        "" if row.gap is None else duration(row.gap),
        hint.prefix_key[:8] if hint else "off",
        ",".join(hint.breakpoints).replace("message:", "") if hint else "",
        duration(lifetime) if lifetime else "",
        *([f"{count:,}" for count in counts] or ["", "", ""]),
        dollars(row.billed.cost_usd) if usage or row.billed.cost_usd else "",
    ]


def verdict(row: Row) -> tuple[str, str]:
    """A few words for the table, and the explanation."""
    if miss := row.miss:
        price = "" if miss.usd is None else f", {dollars(miss.usd)}"
        detail = f" ({miss.detail})" if miss.detail else ""
        return miss.cause.label, f"{miss.tokens:,} tokens{price}{detail}"
    return ("", "") if row.result else ("failed", row.error) if row.error else ("no answer", "")


def totals(usage: Usage) -> str:
    counts = (
        f"Hit rate {usage.hit_rate:.1%}: {usage.cache_read_input_tokens:,} tokens read, "
        f"{usage.cache_creation_input_tokens:,} written, {usage.uncached_input_tokens:,} uncached."
    )
    if usage.cost_usd is None or usage.saved_usd is None:
        return f"{counts}\nCost {dollars(usage.cost_usd)}, saving unknown: no price is known for a model."
    plain = usage.cost_usd + usage.saved_usd
    share = f" ({usage.saved_usd / plain:.0%})" if plain > 0 else ""
    return (
        f"{counts}\nCost {dollars(usage.cost_usd)} against {dollars(plain)} with no cache: "
        f"a saving of {dollars(usage.saved_usd)}{share}."
    )


def loss_table(found: Sequence[Loss]) -> list[str]:
    rows = [[loss.cause.label, f"{loss.calls:,}", f"{loss.tokens:,}", dollars(loss.usd)] for loss in found]
    return table(("Cause", "Calls", "Tokens", "Cost"), rows) if rows else []


def gone(ledger: Ledger) -> list[str]:
    return [f"Retention has taken {what}. Only its totals are counted." for what, _ in ledger.missing]


def lines(ledger: Ledger) -> Iterator[str]:
    status, rows = ledger.status, ledger.rows
    models = ", ".join(dict.fromkeys(row.plan.model for row in rows)) or "no model yet"
    yield printable(f"{status.id}: agent {status.agent} on {models}, {status.status}")
    yield from map(printable, gone(ledger))
    if not (rows or ledger.missing):
        yield "It has made no model call."
        return
    verdicts = [verdict(row) for row in rows]
    yield ""
    yield from table(HEADINGS, [[*cells(ledger, i), label] for i, (label, _) in enumerate(verdicts)])
    yield ""
    for index, (label, why) in enumerate(verdicts):
        if why:
            yield printable(f"#{index} {label}: {why}")
    if found := losses(rows):
        yield from ["", *loss_table(found), ""]
    yield totals(ledger.usage)
