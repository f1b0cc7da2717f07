"""The `warmloop` command. Commands import what they use when they run, so that help is quick."""

import typer

app = typer.Typer(
    help="Run LLM agents as Temporal workflows and keep their prompts in the vendor's cache.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # Its tracebacks can show locals, which hold prompts and keys.
    pretty_exceptions_enable=False,
)


def main() -> None:
    app(prog_name="warmloop")
