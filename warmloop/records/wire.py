"""Records as Temporal payloads.

They are built here as plain JSON, so they keep their key order and their meaning under any data converter.
Codecs and external storage still apply.
"""

from typing import TypeVar

from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from warmloop.records.base import VERSION, Record

R = TypeVar("R", bound=Record)

MAX_PAYLOAD_BYTES = 1_000_000
"""Half of Temporal's limit, which leaves room for a codec that encodes as text."""


def encode(record: Record, *, full: bool = False) -> RawValue:
    """`full` spells out defaults, for results that other people's code reads."""
    fields = record.model_dump(mode="json", exclude_defaults=not full)
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=to_json(fields | {"v": VERSION})))


def decode(kind: type[R], value: RawValue) -> R:
    return kind.model_validate_json(value.payload.data)
