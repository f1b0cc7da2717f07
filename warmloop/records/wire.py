"""Records as Temporal payloads.

They are built here as plain JSON, so they keep their key order and their meaning under any data converter.
Codecs and external storage still apply.
"""

import json
from typing import TypeVar

from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.exceptions import TimeoutError as TemporalTimeout

from warmloop.records.base import VERSION, Record, clean
from warmloop.records.calls import Attempts
from warmloop.records.run import Ask

R = TypeVar("R", bound=Record)

MAX_PAYLOAD_BYTES = 500_000
"""Temporal warns from 512 KiB, and refuses from 2 MiB."""


def encode(record: Record, *, full: bool = False) -> RawValue:
    """`full` spells out defaults, for results that other people's code reads."""
    fields = record.model_dump(mode="json", exclude_defaults=not full)
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=to_json(fields | {"v": VERSION})))


def accept(kind: type[R], value: object) -> R:
    """JSON from any client. JavaScript's may hold half an emoji, which pydantic would refuse."""
    return kind.model_validate_json(clean(json.dumps(value, ensure_ascii=False, default=repr)))


def decode(kind: type[R], value: RawValue) -> R:
    if issubclass(kind, Ask):
        return accept(kind, json.loads(value.payload.data))
    return kind.model_validate_json(value.payload.data)


def attempts_of(error: BaseException) -> Attempts:
    """What a model activity that failed for good had used, from its failure or its last heartbeat."""
    details = error.details if isinstance(error, ApplicationError) else ()
    details = error.last_heartbeat_details if isinstance(error, TemporalTimeout) else details
    return Attempts.model_validate(details[0]) if details else Attempts()
