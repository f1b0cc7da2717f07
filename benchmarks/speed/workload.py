"""What every contender is asked to do. The peers' environments import this, so it needs no package.

A step is one model call and one tool call, and a run ends with one more model call.
"""

import hashlib
from collections.abc import Awaitable, Callable

QUEUE = "bench"
MODELS = {"anthropic": "claude-sonnet-5-6", "openai": "gpt-6.2-sol"}
MAX_STEPS = 10_000
RESULT_BYTES = 2_000
SYSTEM = "".join(f"Rule {n}: look the record up before you answer. " for n in range(400))[:16_000]
MARK = "@job "


def prompt(run: str, steps: int) -> str:
    return f"{MARK}{run}/{steps}/0;"


def answer(steps: int) -> str:
    return f"Read {steps} records."


def _tool(index: int) -> Callable[[str], Awaitable[str]]:
    async def look_up(job: str) -> str:
        """Look a record up.

        Args:
            job: The record's key.
        """
        return f"{MARK}{job};{hashlib.shake_128(job.encode()).hexdigest(RESULT_BYTES // 2)}"[:RESULT_BYTES]

    look_up.__name__ = look_up.__qualname__ = f"look_up_{index}"
    return look_up


TOOLS = [_tool(index) for index in range(10)]
