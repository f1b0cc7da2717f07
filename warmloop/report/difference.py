"""Where two definitions first part ways."""

from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix

from warmloop.records.transcript import Definition

CONTEXT_CHARS = 30


@dataclass(frozen=True, slots=True)
class Difference:
    part: str
    offset: int
    """In characters."""
    before: str
    after: str
    """Like `before`, the text around the offset."""

    def __str__(self) -> str:
        return f"{self.part}, at character {self.offset:,}: {self.before!r} became {self.after!r}"


def first_difference(before: Definition, after: Definition) -> Difference | None:
    # The tools' names come before their parts, so the two lists are in step for as long as they are read.
    for (part, old), (_, new) in zip(_parts(before), _parts(after), strict=True):
        if old != new:
            offset = len(commonprefix([old, new]))  # noqa: RUF071
            return Difference(part, offset, _around(old, offset), _around(new, offset))
    return None


def _parts(definition: Definition) -> Iterator[tuple[str, str]]:
    """In the order in which vendors lay a prompt out."""
    settings = dict(definition.settings)
    yield "model", settings.pop("model")
    yield "list of tools", ", ".join(tool.name for tool in definition.tools)
    for tool in definition.tools:
        yield f"description of tool {tool.name}", tool.description
        yield f"parameters of tool {tool.name}", tool.parameters
    yield "system prompt", definition.system
    for name, value in settings.items():
        yield f"setting {name}", str(value)


def _around(text: str, offset: int) -> str:
    start, end = max(offset - CONTEXT_CHARS, 0), offset + CONTEXT_CHARS
    return f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"
