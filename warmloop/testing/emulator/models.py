"""Each model's traits, read from its id. An id that follows no known pattern is still served."""

import re
from dataclasses import dataclass
from typing import TypeAlias

Version: TypeAlias = tuple[int, int]


def _version(pattern: str, model: str, default: Version) -> Version:
    found = re.search(pattern + r"(\d+)(?:[.-](\d)(?!\d))?", model)
    return (int(found[1]), int(found[2] or 0)) if found else default


@dataclass(frozen=True)
class Claude:
    minimum: int
    window: int
    max_output: int
    thinks_by_default: bool
    always_thinks: bool
    adaptive_thinking: bool
    budget_thinking: bool
    binds_thinking: bool
    keeps_thinking: bool
    forces_tools: bool
    system_messages: bool


def claude(model: str) -> Claude:
    version = _version(r"claude-(?:[a-z]+-)?", model, (5, 6))
    opus, haiku, flagship = "opus" in model, "haiku" in model, "fable" in model or "mythos" in model
    if version >= (5, 0):
        minimum = 1024 if "sonnet" in model and version == (5, 0) else 512
    elif opus:
        minimum = {(4, 5): 4096, (4, 6): 4096, (4, 7): 2048}.get(version, 1024)
    else:
        minimum = (4096 if version >= (4, 5) else 2048) if haiku else 1024
    return Claude(
        minimum=minimum,
        window=1_000_000 if version > (4, 5) else 200_000,
        max_output=128_000 if version > (4, 5) else 64_000,
        thinks_by_default=version >= (5, 0),
        always_thinks=flagship or version >= ((5, 5) if opus else (5, 6)),
        adaptive_thinking=version > (4, 5),
        budget_thinking=version < (4, 7),
        binds_thinking=version > (5, 0),
        keeps_thinking=version >= ((4, 5) if opus else (4, 6)),
        forces_tools=haiku or version <= (5, 0),
        system_messages=version >= (4, 8),
    )


@dataclass(frozen=True)
class Gpt:
    version: Version
    window: int
    reasons: bool
    always_reasons: bool

    @property
    def breakpoints(self) -> bool:
        return self.version >= (5, 6)

    @property
    def binds_reasoning(self) -> bool:
        return self.version >= (6, 2)


def is_openai(model: str) -> bool:
    return bool(re.match(r"gpt-\d|o\d", model))


def gpt(model: str) -> Gpt:
    version = _version("gpt-", model, (4, 1))
    return Gpt(
        version=version,
        window=1_050_000 if version >= (5, 4) else 400_000 if version > (4, 0) else 128_000,
        reasons=version >= (5, 0) or bool(re.match(r"o\d", model)),
        always_reasons="astra" in model or ("sol" in model and version >= (6, 1)),
    )


@dataclass(frozen=True)
class Gemini:
    version: Version
    implicit_minimum: int
    explicit_minimum: int | None
    """`None` where the model has no explicit cache."""
    window: int = 1_048_576


def gemini(model: str, *, vertex: bool = False) -> Gemini:
    version = _version("gemini-", model, (3, 8) if "latest" in model else (4, 0))
    if version < (3, 0):
        return Gemini(version, 2048, 1024 if "flash" in model and not vertex else 2048)
    larger = vertex and re.search(r"3-flash|3\.1-pro|3\.[78]-flash", model)
    return Gemini(version, 6144 if larger else 4096, 4096 if version < (4, 0) else None)
