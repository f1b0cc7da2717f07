"""The errors that warmloop raises to its callers."""


class WarmloopError(Exception):
    """Something that the user can put right. The message names the cause."""


class ConfigError(WarmloopError, ValueError):
    """An agent, a tool, a provider or a submission is not valid."""


class ServerUnavailable(WarmloopError):
    """Temporal cannot be reached or started."""


class RunNotFound(WarmloopError):
    """No run has this id, or its retention has passed."""


class Rejected(WarmloopError):
    """The run did not accept a request, such as a decision on a call that is not waiting."""


class RunFailed(WarmloopError):
    """A run, or a turn of a conversation, stopped on an error. Once that is put right it can be resumed."""

    def __init__(self, message: str, *, id: str, kind: str) -> None:
        super().__init__(message)
        self.id, self.kind = id, kind


class RunCancelled(RunFailed):
    """The run was cancelled. What it had finished is kept."""
