"""The compose file and the image, as far as they can be checked without a Docker engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from tests.support.processes import ROOT, until
from tests.support.runs import unique
from warmloop import server
from warmloop.worker import SHUTDOWN_GRACE

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
INSTRUCTIONS = re.findall(r"^([A-Z]+) (.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
ONE_SHOT = ("schema", "namespace")


def dockerfile(instruction):
    return [arguments for name, arguments in INSTRUCTIONS if name == instruction]


def test_every_image_is_pinned_to_a_release():
    images = [service["image"] for service in SERVICES.values() if "build" not in service]
    for image in [*images, *dockerfile("FROM")]:
        assert re.fullmatch(r"postgres:\d+\.\d+[-\w]*|[\w/-]+:\d+\.\d+\.\d+[-\w]*", image)
    assert SERVICES["schema"]["image"].split(":")[1] == SERVICES["temporal"]["image"].split(":")[1]


def test_only_temporal_and_its_ui_are_published_and_on_loopback():
    published = {name: service["ports"] for name, service in SERVICES.items() if "ports" in service}
    assert published.keys() == {"temporal", "ui"}
    assert all(port.startswith("127.0.0.1:") for ports in published.values() for port in ports)
    assert not any("network_mode" in service for service in SERVICES.values())


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_has_a_health_check_and_waits_until_what_it_needs_is_ready(name):
    assert ("healthcheck" in SERVICES[name]) == ("restart" in SERVICES[name]) == (name not in ONE_SHOT)
    for other, wait in SERVICES[name].get("depends_on", {}).items():
        assert wait["condition"] == f"service_{'completed_successfully' if other in ONE_SHOT else 'healthy'}"


def test_the_database_is_on_a_volume_and_every_mounted_file_exists():
    assert SERVICES["postgres"]["volumes"] == ["postgres:/var/lib/postgresql/data"]
    for name in (*ONE_SHOT, "temporal"):
        ((source, target, _),) = (volume.split(":") for volume in SERVICES[name]["volumes"])
        assert (ROOT / source).is_file()
        assert target in [*SERVICES[name].get("command", ()), *SERVICES[name]["environment"].values()]


@pytest.mark.parametrize("name", ["worker", "agent"])
def test_a_worker_scales_and_has_time_to_finish_its_calls(name):
    assert "container_name" not in SERVICES[name]
    assert int(SERVICES[name]["stop_grace_period"].removesuffix("s")) > SHUTDOWN_GRACE


def test_the_image_does_not_run_as_root():
    assert int(dockerfile("USER")[-1]) > 0
    assert not any({"user", "privileged"} & service.keys() for service in SERVICES.values())


def test_a_build_sees_only_the_files_that_it_copies():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    copied = {path for arguments in dockerfile("COPY") for path in arguments.split()[:-1]}
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert all((ROOT / path).exists() for path in copied)


def test_a_real_key_and_the_emulators_address_never_meet():
    assert [name for name, service in SERVICES.items() if "env_file" in service] == ["agent"]
    assert "emulator" not in json.dumps(SERVICES["agent"])
    # Both an empty value and a `$` would be filled from the caller's shell.
    assert all(value and "$" not in value for value in SERVICES["worker"]["environment"].values())


def test_the_server_has_the_embedded_servers_settings():
    settings = yaml.safe_load((ROOT / "deploy/temporal.yaml").read_text())
    assert {f"{key}={json.dumps(entry['value'])}" for key, (entry,) in settings.items()} == set(
        server.SETTINGS
    )


async def test_the_namespace_script_can_run_twice(client, tmp_path):
    name = unique("namespace")
    (tmp_path / "temporal").symlink_to(await server.find_binary())
    variables = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    for _ in range(2):
        subprocess.run(["sh", ROOT / "deploy/namespace.sh", name], env=variables, check=True)
    found = await client.temporal.workflow_service.describe_namespace(
        DescribeNamespaceRequest(namespace=name)
    )
    assert found.config.workflow_execution_retention_ttl.ToTimedelta() == server.RETENTION


async def test_the_stacks_own_commands_turn_healthy_and_serve_a_run(client, temporal, workers):
    here = {"temporal:7233": temporal.address, "emulator:": "127.0.0.1:", "0.0.0.0": "127.0.0.1"}
    here |= {port: str(server.free_port()) for port in ("8400", "9464")}
    pattern = "|".join(map(re.escape, here))
    services = json.loads(re.sub(pattern, lambda found: here[found[0]], json.dumps(SERVICES)))
    program = Path(sys.executable).with_name(*json.loads(dockerfile("ENTRYPOINT")[0]))

    async def bring_up(service):
        def healthy():
            check = [sys.executable, *service["healthcheck"]["test"][2:]]
            return subprocess.run(check, capture_output=True).returncode == 0

        assert not healthy()
        process = workers.spawn(program, *service["command"], **service.get("environment", {}))
        await until(lambda: process.poll() is not None or healthy())
        assert process.poll() is None, process.log.read_text()
        return process

    processes = [await bring_up(services[name]) for name in ("emulator", "worker")]
    result = await client.result(await client.submit("demo", "Where is the prefix key made?"))
    assert result.stop_reason == "completed"
    assert result.usage.cache_read_input_tokens > 0
    for process in processes:
        process.terminate()
        assert process.wait() == 0
