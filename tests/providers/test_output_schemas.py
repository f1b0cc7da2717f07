"""An answer's schema in each vendor's strict form, without a change of meaning."""

import json
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from warmloop.records.model import ToolSpec


class Parcel(BaseModel):
    kind: Literal["parcel"]
    default: int = Field(default=1, ge=1)


class Letter(BaseModel):
    kind: Literal["letter"]


class Order(BaseModel):
    first: Parcel = Field(description="The first parcel.")
    items: list[Annotated[Parcel | Letter, Field(discriminator="kind")]]
    note: str | None = None


class Tree(BaseModel):
    children: list["Tree"]


class Totals(BaseModel):
    by_country: dict[str, int]


class Anything(BaseModel):
    value: Any


def schema_of(kind):
    return json.dumps(TypeAdapter(kind).json_schema())


@pytest.mark.parametrize("name", ["anthropic", "openai", "openrouter"])
async def test_the_strict_form_takes_a_valid_answer_and_no_extra_member(emulator, talk, name):
    await talk(name, output_schema=schema_of(Order)).send()
    sent = emulator.requests[0].prompt.schema
    parcel = {"kind": "parcel", "default": 2}
    answer = {"first": parcel, "items": [parcel, {"kind": "letter"}], "note": None}
    validator = jsonschema.Draft202012Validator(sent)
    assert validator.is_valid(answer)
    assert not validator.is_valid(answer | {"first": parcel | {"extra": 1}})
    assert "oneOf" not in sent["properties"]["items"]["items"]
    if name != "anthropic":
        assert sent["required"] == ["first", "items", "note"]
        assert sent["properties"]["first"] == {"$ref": "#/$defs/Parcel"}
        assert b'"strict":true' in emulator.requests[0].body


@pytest.mark.parametrize(("kind", "strict"), [(Tree, True), (Totals, False), (Anything, False)])
async def test_openai_is_strict_only_where_that_means_the_same(emulator, talk, kind, strict):
    await talk("openai", output_schema=schema_of(kind)).send()
    form = emulator.requests[0].json["text"]["format"]
    assert (form["strict"], form["schema"]["type"]) == (strict, "object")
    assert strict or form["schema"] == kind.model_json_schema()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("anthropic", Tree), ("anthropic", Totals), ("anthropic", Anything), ("openai", list[int])],
)
async def test_a_schema_that_the_vendor_cannot_enforce_is_asked_for_in_words(emulator, talk, name, kind):
    await talk(name, output_schema=schema_of(kind)).send()
    prompt = emulator.requests[0].prompt
    assert prompt.schema is None
    assert prompt.system.endswith(schema_of(kind))


async def test_a_tool_keeps_its_definitions_and_one_without_arguments_is_an_object(emulator, talk):
    tools = [
        ToolSpec(name="a", description="", parameters=schema_of(Order)),
        ToolSpec(name="b", description="", parameters="{}"),
    ]
    await talk("openai", tools=tools).send()
    sent = [(tool["parameters"], tool["strict"]) for tool in emulator.requests[0].json["tools"]]
    assert sent == [(Order.model_json_schema(), False), ({"type": "object", "properties": {}}, False)]
