"""A support agent whose refunds wait for a person. With no API key it runs on the emulator."""

import asyncio

from offline import vendor_or_emulator

from warmloop import Agent, AgentConfig, Client, HookEvent, ToolContext, tool
from warmloop.testing import Call, Say

ORDERS = {"17": {"item": "kettle", "price": 40, "status": "arrived broken"}}


@tool(inline=True)
def find_order(order_id: str) -> dict:
    """Look up an order."""
    return ORDERS[order_id]


@tool(approval=True)
def refund(order_id: str, dollars: int, context: ToolContext) -> str:
    """Pay money back to the customer."""
    return f"Refunded ${dollars} for order {order_id}, with payment key {context.idempotency_key[:8]}."


agent = Agent(
    "support",
    config=AgentConfig(system_prompt="You help a shop's customers. Look an order up before you refund it."),
    tools=[find_order, refund],
)


async def main() -> None:
    client = await Client.connect()
    async for event in agent.stream("Order 17 arrived broken. Please refund it.", client=client):
        if event.event == HookEvent.APPROVAL:
            # A person would do this, with `warmloop approve` or in the Temporal UI. The run waits a day.
            print("Approving", event.data["tool"], event.data["arguments"])
            await client.approve(event.run_id, event.data["call_id"])
        elif event.event == HookEvent.RESULT:
            print(event.data["result"].output)


def script(prompt):
    calls = [Call("find_order", {"order_id": "17"}), Call("refund", {"order_id": "17", "dollars": 40})]
    return Say(calls=[calls[prompt.step]]) if prompt.step < len(calls) else prompt.results[0]


if __name__ == "__main__":
    with vendor_or_emulator(script):
        asyncio.run(main())
