"""The record of one request."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from warmloop.testing.emulator.prompt import Json, Prompt


@dataclass(eq=False)
class Exchange:
    vendor: str
    method: str
    path: str
    """As the vendor would see it, without the part that picks the vendor."""
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    at: float
    """When it arrived, on the emulator's clock."""
    status: int | None = None
    """`None` until a response begins."""
    ping: bool = False
    """It asked for no output, or for the least that the vendor allows."""
    input_tokens: int = 0
    """The whole prompt. `read` and `written` are parts of it, and `written_long` is a part of `written`."""
    read: int = 0
    written: int = 0
    written_long: int = 0
    output_tokens: int = 0
    dropped_reasoning: int = 0
    upstream: str | None = None
    """Who served it, on OpenRouter."""
    cost: float | None = None
    """The dollars that OpenRouter reported."""
    _json: Json | None = field(default=None, repr=False)
    _prompt: Prompt | None = field(default=None, repr=False)
    _read: Callable[[Json], Prompt] | None = field(default=None, repr=False)

    @property
    def json(self) -> Json:
        if (parsed := self._json) is not None:
            return parsed
        if not self.body:
            raise ValueError("This request had no body, or the emulator has keep_bodies=False.")
        parsed = json.loads(self.body)
        if not isinstance(parsed, dict):
            raise ValueError("The body is not a JSON object.")
        return parsed

    @property
    def prompt(self) -> Prompt:
        if prompt := self._prompt:
            return prompt
        body = self.json
        if self._read is None:
            raise ValueError("This request holds no prompt that the emulator could read.")
        return self._read(body)

    def open(self, body: Json, read: Callable[[Json], Prompt]) -> Prompt:
        self._json, self._prompt, self._read = body, read(body), read
        return self._prompt

    def close(self, *, keep_body: bool) -> None:
        """Parsed forms are several times the size of a body, so they are made again on demand."""
        self._json = self._prompt = None
        if not keep_body:
            self.body, self._read = b"", None
