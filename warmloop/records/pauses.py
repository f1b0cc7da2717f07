"""What a conversation remembers about its own pauses, for the keep-alive planner."""

from typing import Literal

from warmloop.records.base import Record

Wait = Literal["tool", "approval", "turn"]
"""A sub-agent is a tool. A run always goes on after an approval, but a next turn may never come."""


class Pauses(Record):
    """The latest long pauses of each kind, oldest first, in seconds from one request's start to the next."""

    tool: tuple[int, ...] = ()
    approval: tuple[int, ...] = ()
    turn: tuple[int, ...] = ()
    count: int = 0
    """How many pauses of any kind and length these were picked from."""

    def of(self, wait: Wait) -> tuple[int, ...]:
        return {"tool": self.tool, "approval": self.approval, "turn": self.turn}[wait]
