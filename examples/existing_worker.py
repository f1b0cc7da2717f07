"""warmloop inside your own Temporal worker. With no API key it runs on the emulator."""

import asyncio
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.worker import Worker


@activity.defn
async def file_ticket(team: str) -> str:
    return f"Filed with {team}"


@workflow.defn
class Triage:
    @workflow.run
    async def run(self, ticket: str) -> str:
        # An agent's run is a child workflow that takes and gives plain JSON.
        result = await workflow.execute_child_workflow("warmloop.Run", {"agent": "triage", "prompt": ticket})
        timeout = timedelta(seconds=10)
        return await workflow.execute_activity(file_ticket, result["output"], start_to_close_timeout=timeout)


async def main() -> None:
    from warmloop import Agent, AgentConfig, Client, WarmloopPlugin

    agent = Agent("triage", config=AgentConfig(system_prompt="Answer with one word: billing or shipping."))
    temporal = (await Client.connect()).temporal  # Or the Temporal client that you have already.
    async with Worker(
        temporal,
        task_queue="tickets",
        workflows=[Triage],
        activities=[file_ticket],
        plugins=[WarmloopPlugin(agent)],
    ):
        id = f"ticket-{uuid.uuid4()}"
        print(
            await temporal.execute_workflow(Triage.run, "I was charged twice.", id=id, task_queue="tickets")
        )


if __name__ == "__main__":
    from offline import vendor_or_emulator

    with vendor_or_emulator(["billing"]):
        asyncio.run(main())
