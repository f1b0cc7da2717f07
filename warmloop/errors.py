"""The errors that warmloop raises to its callers."""


class WarmloopError(Exception):
    """Something that the user can put right. The message names the cause."""


class ConfigError(WarmloopError, ValueError):
    """An agent, a tool, a provider or a submission is not valid."""
