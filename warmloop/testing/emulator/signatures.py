"""Signatures on reasoning. They hold what they are bound to, so any emulator can check another's."""

import base64
import binascii
from collections.abc import Iterable
from hashlib import sha256

from warmloop.testing.emulator.prompt import Block

WIDTH = 9
# Spelt `+/+/` in standard base64 and `-_-_` in the URL-safe kind, so every signature shows a recoding.
OPENING = b"\xfb\xff\xbf"


def short(value: bytes) -> bytes:
    return sha256(value).digest()[:WIDTH]


def sign(issuer: str, *fields: bytes) -> str:
    """Each field is `WIDTH` bytes long."""
    data = OPENING + b"".join(fields)
    return base64.b64encode(data + short(issuer.encode() + data)).decode()


def verify(issuer: str, signature: str) -> list[bytes] | None:
    """The signed fields, or `None` if the signature is damaged or someone else's."""
    try:
        signed = base64.urlsafe_b64decode(signature)
    except (binascii.Error, ValueError):
        return None
    data = signed[:-WIDTH]
    if signed[-WIDTH:] != short(issuer.encode() + data):
        return None
    return [data[start : start + WIDTH] for start in range(len(OPENING), len(data), WIDTH)]


def content_key(blocks: Iterable[Block]) -> bytes:
    """A digest of what a prompt says, whatever its reasoning, markers and key order."""
    return short(b"".join(block.meaning for block in blocks if block.kind != "reasoning"))
