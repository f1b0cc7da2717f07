"""The `warmloop` command. Commands import what they use when they run, so that help is quick."""

import typer

from warmloop.cli import demo, inspecting, managing, running, serving

app = typer.Typer(
    help="Run LLM agents as Temporal workflows and keep their prompts in the vendor's cache.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # Its tracebacks can show locals, which hold prompts and keys.
    pretty_exceptions_enable=False,
)
for _commands in (demo, running, serving, managing, inspecting):
    app.add_typer(_commands.app)


def main() -> None:
    app(prog_name="warmloop")
