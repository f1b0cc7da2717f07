"""Sorts a vendor's error into the classes that the engine acts on.

Gateways pass one vendor's errors through another's protocol, so the rules are shared.
"""

import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from warmloop.providers.errors import (
    CacheRefused,
    ContextOverflow,
    PermanentError,
    ProviderError,
    TransientError,
)
from warmloop.providers.wire import dumps, loads

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size_error|(prompt|input) is too long"
    r"|maximum (context|model) length|longer than the model's context"
    r"|exceeds? (the )?(available )?context (window|size|limit)|exceeds the maximum number of tokens allowed"
)
# These come as 429, like a rate limit, but waiting does not help.
_SPENT = re.compile(
    r"spend_limit_(reached|exceeded)|insufficient_quota|credit_balance_exhausted|usage_limit_exceeded"
    r'|spending cap|credits are depleted|"quotaid":"[^"]*perday|freetier limit exceeded'
)
_UNSUPPORTED = re.compile(
    r"not supported|unsupported|unknown[ _](parameter|field|name)|unrecognized|extra inputs|not permitted"
    r"|does not support"
)
# An error inside a 200 has no status of its own. One that names none of these is taken for an outage.
_OUR_FAULT = re.compile(
    r"invalid|validation|authentication|permission|billing|not_found|too_large|policy|filter"
)


class Failure(Exception):
    """An error as the vendor sent it: a status, and a body that is parsed or raw."""

    def __init__(self, status: int, body: Any, headers: Mapping[str, str] | None = None) -> None:
        if isinstance(body, str):
            with suppress(ValueError):
                body = loads(body)
        if isinstance(body, list) and body:
            body = body[0]
        inner = body.get("error") or body if isinstance(body, dict) else body
        self.error = inner if isinstance(inner, dict) else {"message": inner}
        self.headers = headers or {}
        self.text = dumps(self.error).decode().lower()
        """Everything that the vendor said, nested errors included, for matching."""
        self.status = status if status >= 300 else self._implied_status()

    def _implied_status(self) -> int:
        code = str(self.error.get("code"))
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
        kind = f"{self.error.get('type')} {code}".lower()
        return 429 if "rate_limit" in kind else 400 if _OUR_FAULT.search(kind) else 500

    def __str__(self) -> str:
        error = self.error
        words = error.get("message") or error.get("detail") or dumps(error).decode()
        # OpenRouter hides the upstream's words behind "Provider returned error".
        metadata = error.get("metadata")
        raw = metadata.get("raw") if isinstance(metadata, dict) else None
        kind = next((k for k in map(error.get, ("code", "type", "status")) if isinstance(k, str)), "")
        return f"{self.status} {kind}".rstrip() + f": {words}" + (f": {raw}" if raw else "")

    def classify(self, fields: Collection[str] = ()) -> ProviderError:
        """`fields` are the cache fields that the request carried."""
        message, delay = str(self), self._delay()
        if _SPENT.search(self.text):
            return PermanentError(message)
        if self.status != 429 and _OVERFLOW.search(self.text):
            return ContextOverflow(message)
        if self.status in (400, 422) and (field := self._blamed(fields)):
            return CacheRefused(message, field=field, unsupported=bool(_UNSUPPORTED.search(self.text)))
        # OpenRouter's 402 passes when it comes with a delay.
        if (
            self.status in (408, 409, 429, 499)
            or self.status >= 500
            or (self.status == 402 and delay is not None)
        ):
            return TransientError(message, retry_after=delay)
        return PermanentError(message)

    def _blamed(self, fields: Collection[str]) -> str | None:
        """The field that is named first, narrowed to its member if that is named too."""
        for text in (str(self.error.get("param")).lower(), self.text):
            named = {
                field: found.start()
                for field in fields
                if (found := re.search(rf"(?<![a-z_]){field.rpartition('.')[2].lower()}(?![a-z_])", text))
            }
            if named:
                first = min(named, key=named.__getitem__)
                return next((field for field in named if field.startswith(f"{first}.")), first)
        return None

    def _delay(self) -> float | None:
        after = self.headers.get("retry-after", "")
        stated = re.search(r'"retrydelay":"([\d.]+)s"', self.text)
        for value, unit in (
            (self.headers.get("retry-after-ms"), 1e-3),
            (after, 1),
            (stated and stated[1], 1),
        ):
            with suppress(ValueError):
                if math.isfinite(seconds := float(value or "") * unit):
                    return max(seconds, 0.0)
        with suppress(ValueError, TypeError):
            return max((parsedate_to_datetime(after) - datetime.now(UTC)).total_seconds(), 0.0)
        return None
