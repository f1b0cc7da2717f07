import asyncio
import json
import os

import psutil
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from tests.cli.driving import Process, error_of, invoke
from warmloop import Client, server


async def retention_days():
    service = (await Client.connect()).temporal.workflow_service
    described = await service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
    return described.config.workflow_execution_retention_ttl.ToTimedelta().days


def test_it_starts_once_is_shared_and_keeps_its_runs(own_server):
    with Process("dev") as first, Process("dev") as second:
        assert first.wait() == second.wait() == 0
    assert first.out == second.out and str(server.home()) in first.out
    assert (first.err + second.err).count("Started the embedded") == 1
    running = asyncio.run(server.ensure())
    assert running.address in first.out and running.ui_url in first.out
    assert asyncio.run(retention_days()) == 30

    invoke("submit", "desk", "hello", "--id", "kept")
    process = psutil.Process(running.pid)
    assert "Stopped" in invoke("dev", "--stop").stderr
    assert "not running" in invoke("dev", "--stop").stderr
    assert json.loads(invoke("submit", "desk", "hello", "--id", "kept", "--json").stdout)["existed"]
    assert asyncio.run(server.ensure()).pid != process.pid


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with no Temporal, where the SDK's download fails without reaching for the network."""

    async def offline(folder):
        raise RuntimeError("no network")

    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("WARMLOOP_TEMPORAL_BIN", raising=False)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)
    monkeypatch.setattr(server, "_from_the_sdk", offline)


def last_error():
    return invoke("dev", code=1).stderr.splitlines()[-1]


def test_the_binary_is_looked_for_in_order_and_each_failure_is_named(bare, tmp_path, monkeypatch):
    assert "brew install temporal" in (error := error_of("dev")) and "no network" in error
    program(tmp_path / "bin/micromamba", "echo no such channel >&2; exit 1")
    assert "micromamba failed" in (error := last_error()) and "no such channel" in error
    program(tmp_path / "conda/bin/temporal", "echo the earlier install; exit 1")
    assert error_of("dev").endswith("did not start: the earlier install")
    program(tmp_path / "bin/temporal", "echo the one on the path; exit 1")
    assert error_of("dev").endswith("did not start: the one on the path")
    monkeypatch.setenv("WARMLOOP_TEMPORAL_BIN", os.fspath(named := tmp_path / "named"))
    assert "WARMLOOP_TEMPORAL_BIN" in error_of("dev")
    program(named, "echo the named one; exit 1")
    assert error_of("dev").endswith("did not start: the named one")
