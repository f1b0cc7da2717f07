"""A ledger as one HTML page that needs no script and no network."""

import jinja2

from warmloop.records.usage import dollars
from warmloop.report import chart, text
from warmloop.report.ledger import Ledger, losses

MAX_ROWS = 200
EDGE_ROWS = 10


def render(ledger: Ledger) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("warmloop.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"dollars": dollars, "count": "{:,}".format, "text": text.printable}
    return pages.get_template("page.html").render(
        status=ledger.status,
        models=", ".join(dict.fromkeys(row.plan.model for row in ledger.rows)),
        calls=len(ledger.rows),
        usage=ledger.usage,
        gone=text.gone(ledger),
        losses=losses(ledger.rows),
        chart=chart.draw(ledger.rows),
        frame=chart,
        headings=text.HEADINGS,
        numeric=text.NUMERIC,
        rows=[(text.cells(ledger, i), *text.verdict(ledger.rows[i])) for i in _shown(ledger)],
    )


def _shown(ledger: Ledger) -> list[int]:
    """A long run shows both ends, its failures and its dearest misses."""
    rows, everything = ledger.rows, range(len(ledger.rows))
    if len(rows) <= MAX_ROWS:
        return list(everything)

    def weight(index: int) -> tuple[bool, float, int]:
        miss = rows[index].miss
        return rows[index].result is None, (miss and miss.usd) or 0, miss.tokens if miss else 0

    notable = sorted((index for index in everything if any(weight(index))), key=weight, reverse=True)
    return sorted({*everything[:EDGE_ROWS], *everything[-EDGE_ROWS:], *notable[: MAX_ROWS - 2 * EDGE_ROWS]})
