"""The `demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from warmloop.cli.common import Codec, execute

app = typer.Typer()


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="The folder to ask about.")] = Path(),
    question: Annotated[
        str, typer.Option(metavar="TEXT", help="What to ask.")
    ] = "What is this project, and how do I run its tests?",
    live: Annotated[
        bool,
        typer.Option("--live", help="Send what it reads to the vendor whose key is set, and pay for it."),
    ] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default the vendor's usual one.")
    ] = None,
    codec: Codec = None,
) -> None:
    """Ask about a folder, kill the worker, see the cache hold."""
    from warmloop.cli.crashing import demonstrate

    execute(demonstrate(folder, question, live=live, model=model, codec=codec))
