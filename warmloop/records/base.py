"""What all records share: immutability, a version and a digest."""

import hashlib
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

VERSION = 1


class Record(BaseModel):
    """Plain data. Defaults are left out of history and digests, so a default may never change."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"
    )

    def compact(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)


class Stored(Record):
    """A record that is a whole payload or file, and so names its format."""

    v: Annotated[int, Field(ge=1, le=VERSION)] = VERSION


def digest(*parts: str | bytes) -> str:
    """128 bits of SHA-256: collision-free in practice, and half the history of the full hash."""
    joined = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(joined).hexdigest()[:32]


def clean(text: str) -> str:
    """Replace lone surrogates, which neither history nor any vendor can carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def explain(error: ValidationError) -> str:
    """One line that names each bad field, without echoing the input."""
    problems = error.errors(include_url=False)[:10]
    return "; ".join(
        f"{'.'.join(map(str, p['loc']))}: {p['msg']}" if p["loc"] else p["msg"] for p in problems
    )
