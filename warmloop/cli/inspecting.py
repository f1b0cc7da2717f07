"""`inspect`, `report` and `check`: whether the cache is hitting, and if not, why and at what price."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmloop.cli import common
from warmloop.cli.common import Codec, Json, RunId, Target
from warmloop.errors import ConfigError, WarmloopError

if TYPE_CHECKING:
    from warmloop.report.check import Build

app = typer.Typer()

# Long enough for a clock that is printed in whole seconds to move on.
BUILDS_APART_SECONDS = 1.0


def _print(lines: Iterable[str]) -> None:
    print("\n".join(lines))


def _print_body(body: bytes) -> None:
    import json

    if sys.stdout.isatty():
        print(common.safe(json.dumps(json.loads(body), indent=2, ensure_ascii=False)))
    else:
        sys.stdout.buffer.write(body)


@app.command()
def inspect(
    id: RunId,
    as_json: Json = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write one page with a chart.")
    ] = None,
    request: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Print the exact request of call N of the table.")
    ] = None,
    codec: Codec = None,
) -> None:
    """Show each model call's hint, cache use, cost and cause of a miss. It needs no worker."""
    if as_json + (html is not None) + (request is not None) > 1:
        raise typer.BadParameter("Choose one of --json, --html and --request")

    async def work() -> None:
        from warmloop.report import ledger, text

        client = await common.connect(codec)
        found = await ledger.read(client, await client.status(id))
        if request is not None:
            from warmloop.report.requests import body

            if request >= len(found.rows):
                raise ConfigError(f"There is no call {request}: {id} has {len(found.rows)}, counted from 0")
            _print_body(await body(found.rows[request]))
        elif html is not None:
            from warmloop.report.page import render

            html.write_text(render(found), encoding="utf-8")
            common.note(f"Wrote {html}")
        elif as_json:
            common.print_json(found.as_json())
        else:
            _print(text.lines(found))

    common.execute(work())


@app.command()
def report(
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="This agent's runs only.")] = None,
    hours: Annotated[
        float | None, typer.Option(min=0, max=1e6, help="Only runs that were open within these many hours.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most runs to read, newest first.")] = 100,
    as_json: Json = False,
    codec: Codec = None,
) -> None:
    """Show hit rate, spend, saving and the dearest misses of recent runs, by agent and prefix key."""

    async def work() -> None:
        from datetime import UTC, datetime, timedelta

        from warmloop.report import fleet

        since = None if hours is None else datetime.now(UTC) - timedelta(hours=hours)
        found = await fleet.survey(await common.connect(codec), agent=agent, since=since, limit=limit)
        if as_json:
            common.print_json(fleet.as_json(found))
        else:
            _print(fleet.lines(found))

    common.execute(work())


@app.command()
def check(
    target: Target,
    builds: Annotated[int, typer.Option(min=2, help="How many fresh processes build the prefix.")] = 2,
    codec: Codec = None,
) -> None:
    """Fail if an agent's prefix differs between processes. It needs no key and no server."""
    with common.reported():
        from warmloop.report.check import findings

        built = [_build_in_fresh_process(target, seed) for seed in range(1, builds + 1)]
        found = list(findings(built))
        _print(common.safe_line(f"{level}: {said}") for level, said in found)
    common.execute(_check_open_runs(built[0], codec))
    if any(level == "FAILED" for level, _ in found):
        raise typer.Exit(1)


def _build_in_fresh_process(target: str, seed: int) -> "Build":
    import subprocess
    import tempfile
    import time

    from warmloop.report.check import Build

    if seed > 1:
        time.sleep(BUILDS_APART_SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "build.json"
        status = subprocess.run(
            [
                sys.executable,
                "-P",
                "-c",
                f"from {__name__} import _builder; _builder()",
                "--",
                target,
                str(file),
            ],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
            stdin=subprocess.DEVNULL,
            stdout=2,
        ).returncode
        if file.exists():
            return Build.model_validate_json(file.read_bytes())
    if status == 1:
        raise typer.Exit(1)  # It has said why.
    raise ConfigError(f"The process that imported {target} ended early, with status {status}")


_builder = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@_builder.command()
def _build(target: str, file: Path) -> None:
    from warmloop.report.check import build, keyless

    with keyless() as default:
        built = common.execute(build(common.load_agent(target), default, common.users_code))
    file.write_text(built.model_dump_json(), encoding="utf-8")


async def _check_open_runs(built: "Build", codec: str | None) -> None:
    from warmloop.report.check import stranded

    try:
        if not await _has_server():
            print("Open runs were not checked, as no Temporal server is set or running.")
            return
        found = [said async for said in stranded(await common.connect(codec), built)]
    except (WarmloopError, OSError) as error:
        found = [f"open runs could not be checked: {error}"]
    _print([common.safe_line(f"warning: {said}") for said in found] or ["ok: no open run needs a lost tool"])


async def _has_server() -> bool:
    from temporalio.envconfig import ClientConfig

    from warmloop import server

    try:
        if ClientConfig.load_client_connect_config().get("target_host"):
            return True
    except (RuntimeError, ValueError):
        return True  # Connecting says what is wrong with the settings.
    return await server.running() is not None
