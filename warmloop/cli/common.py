"""What commands share: errors, loading the user's code, connecting, and text that is safe to show."""

import contextlib
import importlib
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from warmloop.errors import ConfigError, WarmloopError

if TYPE_CHECKING:
    from warmloop.agent import Agent
    from warmloop.client import Client

T = TypeVar("T")

INTERRUPTED = 130

Codec = Annotated[
    str | None,
    typer.Option(
        "--codec",
        envvar="WARMLOOP_CODEC",
        metavar="MODULE:NAME",
        help="A PayloadCodec or DataConverter: an instance, a class or a function that gives one.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The id of a run or conversation.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for the answer.")]
Target = Annotated[str, typer.Argument(metavar="APP:AGENT", help="A module or a file, and a name in it.")]

# Controls but for tab and newline, line separators, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Text with its control characters spelled out. Give it to rich as a `Text`, never as markup."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def safe_line(text: str) -> str:
    """Like `safe`, on one line, so that it cannot pass for a line of the command's own."""
    return safe(text).rstrip().replace("\n", " ").replace("\t", " ")


def note(text: str) -> None:
    """One line on standard error."""
    print(safe_line(text), file=sys.stderr, flush=True)


def command(name: str, *arguments: str, **options: str | None) -> str:
    """A command line that is safe to paste, also when a model chose one of its words."""
    named = [word for option, value in options.items() if value for word in (f"--{option}", value)]
    dashed = any(word.startswith("-") for word in arguments)
    return shlex.join(["warmloop", name, *([*named, "--", *arguments] if dashed else [*arguments, *named])])


def print_json(value: Any) -> None:
    from pydantic_core import to_jsonable_python

    # In ASCII, so that no control character goes out raw.
    print(json.dumps(to_jsonable_python(value)), flush=True)


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turn what the user can put right, and Ctrl-C, into one line and an exit code. Also a decorator."""
    from pydantic import ValidationError

    from warmloop.records.base import explain

    try:
        yield
    except BrokenPipeError:
        raise  # The reader has seen enough, and typer exits quietly.
    except (WarmloopError, ValidationError, OSError) as error:
        note(f"error: {explain(error) if isinstance(error, ValidationError) else error}")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        note("Interrupted.")
        raise typer.Exit(INTERRUPTED) from None


def execute(work: Coroutine[Any, Any, T], loop_factory: Callable[[], Any] | None = None) -> T:
    """Run a command's coroutine. Ctrl-C cancels it."""
    import asyncio

    from warmloop.cli import logs

    logs.for_command()
    with reported(), asyncio.Runner(loop_factory=loop_factory) as runner:
        return runner.run(work)


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    import traceback

    from warmloop.logs import scrub

    try:
        yield
    except Exception as error:
        ours = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
        where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        kind = "" if isinstance(error, WarmloopError) else f"{type(error).__name__}: "
        raise ConfigError(f"Cannot {doing}: {kind}{scrub(str(error))}{where}") from None


def load(target: str) -> Any:
    """What `module:name` or `path/file.py:name` names, seen from the current folder."""
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise ConfigError(f"Expected MODULE:NAME or FILE.py:NAME, such as app:agent, not {target!r}")
    file = Path(source).absolute() if source.endswith(".py") or os.sep in source else None
    if file and not (file.suffix == ".py" and file.is_file()):
        raise ConfigError(f"There is no Python file {source}")
    for folder in map(str, [Path.cwd(), *([file.parent] if file else [])]):
        if folder not in sys.path[:1]:
            sys.path.insert(0, folder)
    # Standard output is for the command's result.
    with users_code(f"import {source}"), contextlib.redirect_stdout(sys.stderr):
        found: Any = importlib.import_module(file.stem if file else source)
    if file and Path(getattr(found, "__file__", None) or "").resolve() != file.resolve():
        raise ConfigError(f"{source} has the name of another module, {file.stem}. Rename the file")
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigError(f"{source} has nothing named {name!r}")
        found = getattr(found, part)
    return found


def load_agent(target: str) -> "Agent":
    """Call it outside the event loop, as a module may start its own. A bad target ends the command."""
    from warmloop.agent import Agent

    with reported():
        if not isinstance(found := load(target), Agent):
            raise ConfigError(f"{target} must be an Agent, not {type(found).__name__}")
        return found


def load_served(target: str) -> "Agent":
    """An agent that this process can serve. A missing key is reported before any server is started."""
    from warmloop.hosting import HostedAgent, family

    agent = load_agent(target)
    with reported():
        for member in family([agent]).values():
            HostedAgent(member)
    return agent


async def connect(codec: str | None, **options: Any) -> "Client":
    """`options` are those of Temporal's `Client.connect`."""
    from warmloop.client import Client

    found = load(codec) if codec else None
    if callable(found):
        with users_code(f"make the codec {codec}"):
            found = found()
    if codec and found is None:
        raise ConfigError(f"{codec} gives None, not a PayloadCodec or a DataConverter")
    return await Client.connect(codec=found, **options)
