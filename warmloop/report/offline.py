"""Built-in providers for building requests that are never sent, on a machine with no key."""

import contextlib
import os
from collections.abc import Iterator

from warmloop.providers.connection import NO_KEY

_PLACEHOLDERS = {
    **{f"{name}_API_KEY": NO_KEY for name in ("ANTHROPIC", "OPENAI", "GEMINI", "OPENROUTER", "AZURE_OPENAI")},
    "AZURE_OPENAI_ENDPOINT": "http://unused.invalid",
    "OPENAI_COMPATIBLE_BASE_URL": "http://unused.invalid",
}


@contextlib.contextmanager
def placeholder_keys() -> Iterator[None]:
    """In the environment, because a user's module may make its own provider as it is imported."""
    unset = {name: value for name, value in _PLACEHOLDERS.items() if not os.environ.get(name, "").strip()}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
