"""The classes of failure that the engine acts on. Each carries the vendor's own message."""

from warmloop.records.usage import Usage


class ProviderError(Exception):
    def __init__(self, message: str, *, usage: Usage | None = None) -> None:
        super().__init__(message)
        self.usage = usage
        """What the failed attempt is known to have used."""


class TransientError(ProviderError):
    """Worth another try: an outage, a rate limit or a reply that was cut."""

    def __init__(self, message: str, *, retry_after: float | None = None, usage: Usage | None = None) -> None:
        super().__init__(message, usage=usage)
        self.retry_after = retry_after


class UnusableReply(TransientError):
    """A whole reply that was billed but cannot be used. It is tried only a few times."""


class PermanentError(ProviderError):
    """No retry will help: a key, a quota, a spend cap or a bad request."""


class ContextOverflow(ProviderError):
    """The prompt does not fit the model's window."""


class CacheRefused(ProviderError):
    """The endpoint refused a cache field that was sent. The engine adds it to `hint.omit` and resends."""

    def __init__(self, message: str, *, field: str, unsupported: bool = False) -> None:
        super().__init__(message)
        self.field = field
        self.unsupported = unsupported
        """The endpoint lacks the field altogether, so other runs should leave it out too."""


class CacheLost(ProviderError):
    """`Request.stored_cache` has expired or was deleted."""
