"""An agent that answers questions about a folder. `warmloop worker warmloop.demo:agent` serves it."""

import os
from pathlib import Path
from typing import Any

NAME = "demo"


def __getattr__(name: str) -> Any:
    """Made on demand, so that the emulator's script can be imported without it."""
    if name != "agent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from warmloop.demo.reader import make_agent

    # Whoever can submit a run can read the folder, so the default is warmloop's own source.
    folder = os.environ.get("WARMLOOP_DEMO_FOLDER") or Path(__file__).parents[1]
    return globals().setdefault(name, make_agent(Path(folder), os.environ.get("WARMLOOP_DEMO_MODEL") or None))
