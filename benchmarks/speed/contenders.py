"""Who runs, and in which environment."""

import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache" / "speed"
REQUIREMENTS = Path(__file__).parent / "requirements"


class Failed(Exception):
    """A figure could not be measured, or would be of a wrong run."""


@dataclass(frozen=True)
class Contender:
    name: str
    worker: str
    inline: bool = False
    requirements: str = ""
    package: str = ""
    """What a user of this peer imports."""
    rivals: tuple[str, ...] = ()

    def python(self) -> Path:
        return installed(self.requirements) / "python" if self.requirements else Path(sys.executable)


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("warmloop", "ours", rivals=("pydantic-ai", "openai-agents")),
        # Pydantic AI has one mode, so it stands in both classes.
        Contender("warmloop-inline", "ours", inline=True, rivals=("pydantic-ai", "openai-agents-local")),
        Contender("pydantic-ai", "pydantic_ai", False, "pydantic-ai", "pydantic_ai"),
        Contender("openai-agents", "openai_agents", False, "openai-agents", "agents"),
        Contender("openai-agents-local", "openai_agents", True, "openai-agents"),
        Contender("floor", "floor"),
        Contender("floor-local", "floor", inline=True),
    )
}


def installed(name: str) -> Path:
    """The `bin` folder of an environment that holds `requirements/NAME.txt`."""
    wanted, folder = REQUIREMENTS / f"{name}.txt", CACHE / name
    stamp = folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print(f"Installing {name} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        command = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--requirement", wanted]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise Failed(f"pip could not install {wanted}")
        stamp.write_text(wanted.read_text())
    return folder / "bin"
