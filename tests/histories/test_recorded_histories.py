import gzip
import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Interceptor, Replayer, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from tests.support.runs import make_agent
from warmloop import Snapshot, WarmloopPlugin
from warmloop.records import names


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json.gz")), ids=lambda path: path.name)
def recorded(request):
    return json.loads(gzip.decompress(request.param.read_bytes()))


class Requests(Interceptor):
    """A replay does not compare inputs, so the model calls that it would schedule are collected here."""

    def __init__(self):
        self.inputs = []

    def workflow_interceptor_class(self, input):
        inputs = self.inputs

        class Outbound(WorkflowOutboundInterceptor):
            def start_activity(self, input):
                if input.activity == names.MODEL:
                    inputs.append(input.args[0].payload.data)
                return self.next.start_activity(input)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound):
                self.next.init(Outbound(outbound))

        return Inbound


async def test_histories_replay_on_a_cold_worker_with_the_same_hints(recorded):
    kinds = set()
    for found in recorded["histories"]:
        history, requests = WorkflowHistory.from_json(found["id"], found["history"]), Requests()
        await Replayer(workflows=[], plugins=[WarmloopPlugin()], interceptors=[requests]).replay_workflow(
            history
        )
        scheduled = [event.activity_task_scheduled_event_attributes for event in history.events]
        stored = [
            json.loads(about.input.payloads[0].data)
            for about in scheduled
            if about.activity_type.name == names.MODEL
        ]
        again = [json.loads(data) for data in requests.inputs]
        assert [(call["cache"], call["prompt"]) for call in again] == [
            (call["cache"], call["prompt"]) for call in stored
        ]
        assert all(call["v"] >= 1 for call in stored)
        kinds |= {about.activity_type.name for about in scheduled}
        kinds.add(history.events[0].workflow_execution_started_event_attributes.workflow_type.name)
    assert kinds >= {names.RUN, names.CONVERSATION, names.PREFIX, names.PING, names.IMPORT, names.TOOL}


async def test_a_saved_snapshot_gives_the_request_that_it_gave_then(recorded, emu, temporal):
    agent = make_agent(name="recorded", context=lambda: "It is noon")
    await agent.run("Fork", snapshot=Snapshot.model_validate_json(recorded["snapshot"]))
    assert emu.requests[0].body.decode() == recorded["fork"]
