"""What the emulated model says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from warmloop.testing.emulator.prompt import BYTES_PER_TOKEN, Call, Prompt, count_tokens

THOUGHT = "Let me think this through."
ANSWER = "This is the emulator's answer."


@dataclass(frozen=True)
class Say:
    """One reply.

    `stop` is `length`, `refusal`, `pause`, `overflow`, `malformed` or the vendor's own string. With
    `thinking`, the reply carries signed reasoning wherever that model would give it.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    stop: str | None = None
    thinking: bool = True

    @property
    def tokens(self) -> int:
        return count_tokens(self.text) + sum(count_tokens(call.name + call.raw) for call in self.calls)

    def within(self, limit: int | None) -> "Say":
        """The part of this reply that fits an output limit."""
        if limit is None or self.tokens <= limit:
            return self
        return replace(self, text=self.text[: limit * BYTES_PER_TOKEN], calls=(), stop="length")


Script: TypeAlias = Callable[[Prompt], Say | str] | Sequence[Say | str] | None


def play(script: Script, prompt: Prompt) -> Say:
    """A list is indexed by the prompt's step, so that a request sent again gets the same reply."""
    if not script:
        return Say(ANSWER)
    if isinstance(script, str):
        raise TypeError("a script is a function or a list of replies, not a string")
    said = script(prompt) if callable(script) else script[min(prompt.step, len(script) - 1)]
    if not isinstance(said, Say | str):
        raise TypeError(f"a script must give a Say or a string, not {said!r}")
    return Say(said) if isinstance(said, str) else said


def pieces(text: str) -> list[str]:
    """The deltas that a text is streamed in: several, and never more than a few dozen."""
    size = max(1, min(len(text) // 3, 16), len(text) // 32)
    return [text[start : start + size] for start in range(0, len(text), size)]
