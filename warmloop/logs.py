"""Logging, and keeping secrets out of error text."""

import functools
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from warmloop.records.base import clean

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"(?P<lead>\b(?:Bearer|Basic) (?=[\w.~+/=-]{16})|[?&](?:api_?key|key|token|access_token|sig)=)[^\s&'\"]+"
    r"|(?P<user>://[^\s/:@]{1,200}:)[^\s/@]{1,500}(?=@)",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 8
_LONGEST_ERROR = 8_000


def logger() -> Any:
    """The application's structlog set-up if it has one. Otherwise standard error, as stdout is the user's."""
    import structlog

    if structlog.is_configured():
        return structlog.get_logger("warmloop")
    return _default_logger(sys.stderr)


@functools.lru_cache(maxsize=1)
def _default_logger(stream: TextIO) -> Any:
    import structlog

    renderer = structlog.processors.LogfmtRenderer(key_order=["event"], bool_as_flag=False)
    return structlog.wrap_logger(structlog.PrintLogger(stream), processors=[renderer]).bind()


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """Error text that is fit for history, a log or a model."""
    from_environment = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for secret in sorted({*secrets, *from_environment}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return _SECRET_TEXT.sub(r"\g<lead>\g<user>[redacted]", clean(text[:_LONGEST_ERROR]))
