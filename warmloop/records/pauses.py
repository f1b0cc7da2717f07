"""What a conversation remembers about its own pauses, for the keep-alive planner."""

from typing import Literal

from warmloop.records.base import Record

Wait = Literal["tool", "approval", "turn"]
"""A sub-agent is a tool. A run always goes on after an approval, but a next turn may never come."""


class Pauses(Record):
    """The latest pauses of each kind, oldest first, in seconds from one request's start to the next."""

    tool: tuple[int, ...] = ()
    approval: tuple[int, ...] = ()
    turn: tuple[int, ...] = ()
