import pytest
from pydantic import BaseModel, Field

from tests.support.runs import MODELS, assert_warm, fetch, make_agent, serving
from warmloop.testing import Call, Say

pytestmark = pytest.mark.usefixtures("temporal")


class Order(BaseModel):
    id: int = Field(gt=0)
    status: str


@pytest.mark.parametrize("vendor", MODELS)
async def test_the_schema_is_set_from_the_start_and_a_bad_answer_is_repaired(emu, vendor):
    emu.script = [
        Say(calls=[Call("fetch", {"n": 1})]),
        '{"id": 0, "status": "x"}',
        '{"id": 17, "status": "sent"}',
    ]
    result = await make_agent(fetch, vendor=vendor, output_type=Order).run("Go")
    assert result.output == Order(id=17, status="sent")
    assert all(set(exchange.prompt.schema["properties"]) == {"id", "status"} for exchange in emu.requests)
    assert "id: Input should be greater than 0" in emu.requests[2].prompt.last_user
    assert_warm(emu.requests)


async def test_repairs_are_bounded(emu):
    emu.script = ["Not JSON"]
    result = await make_agent(output_type=Order).run("Go")
    assert (result.stop_reason, result.output, result.partial_output) == ("invalid_output", None, "Not JSON")
    assert len(emu.requests) == 3


async def test_a_remote_client_gets_json_or_the_type_it_names(emu, client):
    emu.script, agent = ['{"id": 17, "status": "sent"}'], make_agent(output_type=Order)
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go")
        assert (await client.result(id)).output == {"id": 17, "status": "sent"}
    assert (await client.result(id, Order)).output == Order(id=17, status="sent")
