"""The commands that serve: `dev`, `worker` and `emulator`."""

import re
import shlex
import signal
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmloop.cli.common import Codec, connect, execute, load_served, note, reported, safe_line
from warmloop.errors import ConfigError

if TYPE_CHECKING:
    from temporalio.runtime import Runtime

app = typer.Typer()

DAY = 86_400


@app.command()
def dev(stop: Annotated[bool, typer.Option("--stop", help="Stop it. Its runs are kept.")] = False) -> None:
    """Start the embedded Temporal server in the background."""
    from warmloop import server

    if stop:
        note("Stopped the embedded server." if execute(server.stop()) else "It was not running.")
        return
    running = execute(server.ensure())
    print(f"address  {running.address}\nUI       {running.ui_url}\ndata     {safe_line(str(server.home()))}")
    note("It stays up, and programs share it unless TEMPORAL_ADDRESS is set. To stop it: warmloop dev --stop")


def _number(metavar: str, help: str, low: float, high: float) -> Any:
    def check(value: float | None) -> float | None:
        # Typer's own range lets NaN through.
        if value is not None and not low <= value <= high:
            raise typer.BadParameter(f"it must be from {low:,} to {high:,}")
        return value

    return typer.Option(metavar=metavar, help=help, callback=check)


Targets = Annotated[list[str], typer.Argument(metavar="APP:AGENT...", help="The agents to serve.")]
Grace = Annotated[float | None, _number("SECONDS", "How long calls may go on after SIGTERM.", 0, DAY)]
Sticky = Annotated[float | None, _number("SECONDS", "How long a run waits for its last worker.", 0.1, DAY)]
Activities = Annotated[int | None, _number("N", "Model calls and tools at once, for each queue.", 1, 10**6)]
Rate = Annotated[float | None, _number("N", "Model calls and tools a second, on all workers.", 0.001, 10**6)]
CacheBytes = Annotated[int | None, _number("N", "Memory for transcripts.", 0, 10**12)]
Metrics = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback by default.")
]
LogJson = Annotated[
    bool | None, typer.Option("--log-json/--log-text", help="By default JSON lines, but text on a terminal.")
]


@app.command()
@reported()
def worker(
    targets: Targets,
    shutdown_grace: Grace = None,
    sticky_timeout: Sticky = None,
    max_activities: Activities = None,
    activities_per_second: Rate = None,
    cache_bytes: CacheBytes = None,
    metrics: Metrics = None,
    log_json: LogJson = None,
    codec: Codec = None,
) -> None:
    """Serve agents' task queues until SIGTERM or Ctrl-C."""
    import uvloop

    from warmloop.cli import logs
    from warmloop.worker import serve

    as_json = not sys.stderr.isatty() if log_json is None else log_json
    logs.for_worker(as_json=as_json)
    runtime = _runtime(metrics, as_json=as_json)
    agents = [load_served(target) for target in targets]
    options: dict[str, Any] = {
        "shutdown_grace": shutdown_grace,
        "sticky_timeout": sticky_timeout,
        "max_concurrent_activities": max_activities,
        "max_task_queue_activities_per_second": activities_per_second,
        "cache_bytes": cache_bytes,
    }

    async def work() -> None:
        given = {name: value for name, value in options.items() if value is not None}
        await serve(*agents, client=await connect(codec, runtime=runtime), **given)

    # About a tenth less CPU a step.
    execute(work(), uvloop.new_event_loop)


def _runtime(metrics: str | None, *, as_json: bool) -> "Runtime":
    from temporalio.runtime import LoggingConfig, LoggingFormat, PrometheusConfig, Runtime, TelemetryConfig

    logging = LoggingConfig(LoggingConfig.default.filter, format=LoggingFormat.JSON if as_json else None)
    if metrics is None:
        return Runtime(telemetry=TelemetryConfig(logging=logging))
    if not (parts := re.fullmatch(r"(?:(.*):)?([0-9]{1,5})", metrics)):
        raise ConfigError(f"--metrics takes PORT or HOST:PORT, not {metrics!r}")
    address = f"{'127.0.0.1' if parts[1] in (None, '', 'localhost') else parts[1]}:{parts[2]}"
    try:
        return Runtime(telemetry=TelemetryConfig(logging=logging, metrics=PrometheusConfig(address)))
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"Cannot serve metrics on {address}: {error}") from None


@app.command()
@reported()
def emulator(
    port: Annotated[int, typer.Option(min=0, max=65_535, metavar="N", help="0 takes a free one.")] = 8400,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="It checks no key.")] = "127.0.0.1",
) -> None:
    """Serve the vendor emulator and print its variables."""
    from warmloop.demo.script import script
    from warmloop.testing import Emulator

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Emulator(script, host=host or "127.0.0.1", port=port, keep_bodies=False) as running:
        try:
            exports = (f"export {name}={shlex.quote(value)}" for name, value in running.env().items())
            print("\n".join(exports), flush=True)
            note(f"The emulator listens on {running.host}:{running.port}. Ctrl-C stops it.")
            while True:
                time.sleep(60)
                # Only tests read them, and they would pile up.
                running.requests.clear()
                running.cache_requests.clear()
        except KeyboardInterrupt:
            return
