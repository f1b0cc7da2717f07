"""The embedded default: Temporal's dev server on loopback, shared by a user's processes."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import platformdirs
from filelock import AsyncFileLock
from pydantic import BaseModel
from temporalio.api.workflowservice.v1 import (
    DescribeNamespaceRequest,
    GetClusterInfoRequest,
    UpdateNamespaceRequest,
)
from temporalio.service import ConnectConfig, RPCError, ServiceClient

from warmloop.errors import ServerUnavailable
from warmloop.logs import logger

PORT, UI_PORT = 7233, 8233
RETENTION = timedelta(days=30)
START_TIMEOUT, START_TRIES = 60, 3
INSTALL_TIMEOUT = 600

SETTINGS = (
    # The default limit adds about 50 ms to every task.
    "history.transferProcessorMaxPollRPS=10000",
    "system.enableActivityEagerExecution=true",
)


class Server(BaseModel):
    pid: int
    port: int
    ui_port: int
    cluster_id: str = ""

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def ui_url(self) -> str:
        return f"http://127.0.0.1:{self.ui_port}"


def home() -> Path:
    folder = Path(os.environ.get("WARMLOOP_HOME") or platformdirs.user_data_dir("warmloop")).expanduser()
    # Its database holds every prompt.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


async def ensure() -> Server:
    """The running server, started if need be. It outlives this process, as others may share it."""
    async with AsyncFileLock(home() / "server.lock"):
        if found := await running():
            return found
        last = _recorded()
        port = free_port(last.port if last else PORT)
        server = await start(home(), port, free_port(last.ui_port if last else UI_PORT))
        draft = home() / "server.json.new"
        draft.write_text(server.model_dump_json())
        draft.replace(home() / "server.json")
        logger().info("warmloop.server_started", address=server.address, ui=server.ui_url)
        return server


async def running() -> Server | None:
    server = _recorded()
    # After a reboot, both the port and the process id may be someone else's.
    return server if server and await _cluster_id(server) == server.cluster_id else None


async def stop() -> bool:
    """Returns whether it was running."""
    async with AsyncFileLock(home() / "server.lock"):
        if (server := await running()) is None:
            return False
        os.kill(server.pid, signal.SIGTERM)
        deadline = time.monotonic() + START_TIMEOUT
        while free_port(server.port) != server.port and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return True


async def start(folder: Path, port: int, ui_port: int, settings: Sequence[str] = SETTINGS) -> Server:
    """Start a server that keeps its database and log in this folder."""
    # It picks several more ports for itself, and another process may take one before it binds.
    for _ in range(START_TRIES - 1):
        try:
            return await _start(folder, port, ui_port, settings)
        except ServerUnavailable as error:
            if "address already in use" not in str(error):
                raise
    return await _start(folder, port, ui_port, settings)


async def _start(folder: Path, port: int, ui_port: int, settings: Sequence[str]) -> Server:
    command = [await find_binary(), "server", "start-dev", "--ip", "127.0.0.1", "--log-level", "warn"]
    command += ["--port", str(port), "--ui-port", str(ui_port), "--db-filename", str(folder / "temporal.db")]
    command += ["--sqlite-pragma", "journal_mode=WAL"]
    command += [part for setting in settings for part in ("--dynamic-config-value", setting)]
    log = folder / "server.log"
    # It outlives the caller, and has no use for the caller's API keys.
    environment = {name: os.environ[name] for name in ("PATH", "HOME", "SYSTEMROOT") if name in os.environ}
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    server, deadline = Server(pid=process.pid, port=port, ui_port=ui_port), time.monotonic() + START_TIMEOUT
    try:
        while process.returncode is None and time.monotonic() < deadline:
            if cluster_id := await _cluster_id(server, prepare=True):
                return server.model_copy(update={"cluster_id": cluster_id})
            await asyncio.sleep(0.02)
        raise ServerUnavailable(
            f"The embedded Temporal server did not start: {log.read_text()[-1_000:].strip()}"
        )
    except BaseException:
        process.kill()
        raise


def _recorded() -> Server | None:
    record = home() / "server.json"
    return Server.model_validate_json(record.read_bytes()) if record.exists() else None


async def _cluster_id(server: Server, *, prepare: bool = False) -> str | None:
    if not _listening(server.port):
        return None
    with contextlib.suppress(RuntimeError, RPCError, TimeoutError):
        async with asyncio.timeout(10):
            service = (await ServiceClient.connect(ConnectConfig(server.address))).workflow_service
            if prepare:
                await service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
                longer = UpdateNamespaceRequest(namespace="default")
                longer.config.workflow_execution_retention_ttl.FromTimedelta(RETENTION)
                await service.update_namespace(longer)
            return (await service.get_cluster_info(GetClusterInfoRequest())).cluster_id
    return None


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port(preferred: int = 0) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


async def find_binary() -> str:
    """A setting, `PATH`, an earlier install, conda-forge, and last the SDK's own download."""
    if named := os.environ.get("WARMLOOP_TEMPORAL_BIN"):
        if not (found := shutil.which(named)):
            raise ServerUnavailable(f"WARMLOOP_TEMPORAL_BIN is {named!r}, which is not a program")
        return found
    if found := shutil.which("temporal"):
        return found
    folder = platformdirs.user_cache_path("warmloop", ensure_exists=True)
    async with AsyncFileLock(folder / "install.lock"):
        problems = []
        for install in (None, _from_conda_forge, _from_the_sdk):
            try:
                await (install(folder) if install else asyncio.sleep(0))
            except (RuntimeError, OSError, TimeoutError) as error:
                problems.append(str(error).strip()[-300:])
            for path in (folder / "conda/bin/temporal", *folder.glob("temporal-cli-*")):
                if path.suffix != ".downloading" and os.access(path, os.X_OK):
                    return str(path)
    raise ServerUnavailable(
        "The embedded server needs Temporal's command line, and it could not be installed. Install it "
        "(`brew install temporal`, conda-forge's `temporalio-cli`, or https://docs.temporal.io/cli), "
        f"or set TEMPORAL_ADDRESS to a running server. What failed: {'; '.join(problems)}"
    )


async def _from_conda_forge(folder: Path) -> None:
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if manager is None:
        return
    logger().info("warmloop.installing_temporal", source="conda-forge")
    command = [
        manager,
        "create",
        "-qy",
        "-p",
        str(folder / "conda"),
        "--override-channels",
        "-c",
        "conda-forge",
    ]
    try:
        await asyncio.to_thread(
            subprocess.run,
            [*command, "temporalio-cli"],
            capture_output=True,
            check=True,
            timeout=INSTALL_TIMEOUT,
        )
    except subprocess.SubprocessError as error:
        raise RuntimeError(f"{Path(manager).name} failed: {getattr(error, 'stderr', b'')!r}") from None


async def _from_the_sdk(folder: Path) -> None:
    from temporalio.testing import WorkflowEnvironment

    logger().info("warmloop.installing_temporal", source="temporal.download")
    async with asyncio.timeout(INSTALL_TIMEOUT):
        # The SDK downloads the binary only as a part of starting it.
        await (await WorkflowEnvironment.start_local(download_dest_dir=str(folder))).shutdown()
