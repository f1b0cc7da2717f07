"""A real model server. What it needs is installed once, in the user's cache folder."""

import asyncio
import contextlib
import http.client
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

import platformdirs
import pytest
from filelock import FileLock

from tests.support.processes import until
from warmloop.server import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Llama:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def computed(self):
        """How many prompt tokens the server has processed, by its own count. `None` until it is up."""
        with (
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection,
            contextlib.suppress(ConnectionError),
        ):
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
            if found := re.search(r"^llamacpp:prompt_tokens_total (\S+)", text, re.MULTILINE):
                return int(float(found[1]))
        return None


def find_server(folder):
    if found := shutil.which("llama-server") or shutil.which(folder / "llama.cpp/bin/llama-server"):
        return found
    if not shutil.which("micromamba"):
        pytest.fail("Put llama.cpp's llama-server on PATH, or micromamba to install it", pytrace=False)
    command = ["micromamba", "create", "-qy", "-p", folder / "llama.cpp", "--override-channels"]
    subprocess.run([*command, "-c", "conda-forge", "llama.cpp"], check=True)
    return folder / "llama.cpp/bin/llama-server"


def find_model(folder):
    path = folder / f"{MODEL.rpartition('/')[2]}.gguf"
    if not path.exists():
        # Its packages are in the `real` extra, which the other tests do without.
        from tests.real.convert import convert

        convert(MODEL, path)
    return path


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = platformdirs.user_cache_path("warmloop-tests", ensure_exists=True)
    with FileLock(folder / "install.lock"):
        command = [find_server(folder), "--model", find_model(folder)]
    server, log = Llama(free_port()), tmp_path_factory.mktemp("llama") / "server.log"
    command += ["--host", "127.0.0.1", "--port", str(server.port), "--metrics", "--temp", "0"]
    command += ["--ctx-size", "4096", "--parallel", "1", "--threads", str(max(os.cpu_count() // 2, 1))]

    def ready():
        assert process.poll() is None, log.read_text()
        return server.computed() is not None

    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            asyncio.run(until(ready))
            yield server
        finally:
            process.kill()
