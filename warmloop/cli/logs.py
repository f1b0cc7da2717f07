"""Where the command's logs go: a worker's in full, and a few plain lines for the other commands."""

import logging
import sys
from collections.abc import Callable

import structlog
from structlog.typing import EventDict, Processor

from warmloop.cli.common import note, safe
from warmloop.logs import scrub

# The commands say these in their own words.
_SAID_ELSEWHERE = ("warmloop.usage", "warmloop.no_worker")
_SENTENCES = {
    "warmloop.server_started": "Started the embedded Temporal server at {address}.",
    "warmloop.installing_temporal": "Installing Temporal's command line from {source}. This happens once.",
    "warmloop.model_failed": "Attempt {attempt} at the model call failed: {error}",
}


class _Lines(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        self._write(self.format(record))


def _scrubbed(_logger: object, _level: str, event: EventDict) -> EventDict:
    if event["event"] == "warmloop.usage":
        return event  # It comes at every step, and holds no free text.
    return {name: scrub(value) if isinstance(value, str) else value for name, value in event.items()}


def _configure(first: list[Processor], last: list[Processor], write: Callable[[str], None]) -> None:
    """Libraries' warnings take the same form as warmloop's events."""
    formatter = structlog.stdlib.ProcessorFormatter
    structlog.configure(
        processors=[*first, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    handler = _Lines(write)
    handler.setFormatter(formatter(processors=[formatter.remove_processors_meta, *last]))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("warmloop").setLevel(logging.INFO)
    # It warns of each failed activity with a traceback, after warmloop has logged the cause.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)


def for_worker(*, as_json: bool) -> None:
    # Tracebacks are made text here, so that no renderer can show their locals.
    stamped: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    renderer = structlog.processors.JSONRenderer() if as_json else structlog.dev.ConsoleRenderer(colors=False)
    _configure([], [*stamped, _scrubbed, renderer], lambda line: print(safe(line), file=sys.stderr))


def for_command() -> None:
    """An application that has set structlog up keeps its set-up."""
    if not structlog.is_configured():
        _configure([_only_news], [_scrubbed, _sentence], note)


def _only_news(_logger: object, _level: str, event: EventDict) -> EventDict:
    if event["event"] in _SAID_ELSEWHERE:
        raise structlog.DropEvent
    return event


def _sentence(_logger: object, _level: str, event: EventDict) -> str:
    if sentence := _SENTENCES.get(event["event"]):
        return sentence.format_map(event)
    fields = (f"{name}={value}" for name, value in event.items() if name not in ("event", "exc_info"))
    return " ".join([str(event["event"]), *fields])
