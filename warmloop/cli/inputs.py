"""The options that start a run or a conversation."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmloop.errors import ConfigError

if TYPE_CHECKING:
    from warmloop.agent import Prompt
    from warmloop.records.messages import Media
    from warmloop.records.plan import Snapshot

PromptText = Annotated[str, typer.Argument(metavar="PROMPT", help="The prompt, or - for standard input.")]
Id = Annotated[
    str | None, typer.Option("--id", metavar="ID", help="Use this id, or join the run that has it.")
]
Files = Annotated[
    list[Path] | None, typer.Option("--file", metavar="FILE", help="An image or a PDF. May be repeated.")
]
KeySalt = Annotated[str, typer.Option(metavar="TEXT", help="Keep this tenant's cache apart from others'.")]
SnapshotFile = Annotated[
    Path | None, typer.Option("--snapshot", metavar="FILE", help="Go on from this saved transcript.")
]
BudgetSteps = Annotated[int | None, typer.Option(metavar="N", help="Stop after this many model calls.")]
BudgetTokens = Annotated[int | None, typer.Option(metavar="N", help="Stop after this many tokens.")]
BudgetUsd = Annotated[float | None, typer.Option(metavar="USD", help="Stop after this many dollars.")]
TaskQueue = Annotated[str | None, typer.Option(metavar="NAME", help="By default the agent's name.")]


def decoded(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError("Standard input is not UTF-8 text") from None


def read_prompt(text: str, files: list[Path] | None) -> "Prompt":
    if text == "-":
        text = decoded(sys.stdin.buffer.read())
    if not (text.strip() or files):
        raise ConfigError("The prompt is empty")
    return [*map(_media, files), *([text] if text.strip() else [])] if files else text


def _media(path: Path) -> "Media":
    from warmloop.records.messages import Media
    from warmloop.records.run import MAX_PROMPT_BYTES

    if not path.is_file():
        raise ConfigError(f"There is no file {path}")
    if (size := path.stat().st_size) > MAX_PROMPT_BYTES:
        raise ConfigError(f"{path} has {size:,} bytes, and a prompt holds at most {MAX_PROMPT_BYTES:,}")
    try:
        return Media.from_file(path)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def start_options(
    id: str | None,
    key_salt: str,
    snapshot: Path | None,
    steps: int | None,
    tokens: int | None,
    usd: float | None,
) -> dict[str, Any]:
    from pydantic import ValidationError

    from warmloop.records.base import explain
    from warmloop.records.plan import Budget
    from warmloop.submissions import check_id

    try:
        budget = Budget(steps=steps, tokens=tokens, usd=usd)
    except ValidationError as error:
        raise ConfigError(f"The budget is not valid: {explain(error)}") from None
    return {
        # An unset shell variable gives an empty id, which must not start a second run.
        "id": None if id is None else check_id(id),
        "key_salt": key_salt,
        "budget": budget,
        "snapshot": snapshot and _read_snapshot(snapshot),
    }


def _read_snapshot(path: Path) -> "Snapshot":
    from pydantic import ValidationError

    from warmloop.records.base import explain
    from warmloop.records.plan import Snapshot

    try:
        return Snapshot.model_validate(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        why = explain(error) if isinstance(error, ValidationError) else f"it is not JSON: {error}"
        raise ConfigError(f"{path} is not a file from `warmloop snapshot` ({why})") from None
