import pytest

from tests.support.processes import until
from tests.support.runs import SYSTEM, assert_warm, fetch, is_summary, make_agent, serving
from warmloop import Limits, tool
from warmloop.errors import Rejected
from warmloop.local import PRIVATE
from warmloop.testing import Call, Say


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    @tool(approval=True)
    def refund(amount: int) -> str:
        refunds.append(amount)
        return "refunded"

    return refund


def asks(*amounts):
    return Say(calls=[Call("refund", {"amount": amount}, id=f"call_{amount}") for amount in amounts])


async def test_each_call_is_decided_on_its_own_and_siblings_run_once(emu, client, refund, refunds):
    mails = []
    emu.script = [Say(calls=[*asks(1, 2, 3).calls, Call("mail", {})]), "done"]
    agent = make_agent(refund, tool(name="mail")(lambda: mails.append(1)))
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go")
        pending = await until(lambda: mails and client.pending(id))
        assert [(p.call_id, p.tool, p.arguments.replace(" ", "")) for p in pending] == [
            (f"call_{n}", "refund", f'{{"amount":{n}}}') for n in (1, 2, 3)
        ]
        with pytest.raises(
            Rejected, match=r"No call call_9 waits for approval \(waiting: call_1, call_2, call_3\)"
        ):
            await client.approve(id, "call_9")
        with pytest.raises(Rejected, match="other arguments"):
            await client.approve(id, "call_1", arguments={"amount": True})
        await client.approve(id, "call_1", arguments={"amount": 1})
        await client.approve(id, "call_1")
        with pytest.raises(Rejected, match="already decided: approved"):
            await client.deny(id, "call_1")
        await client.deny(id, "call_2", "Too much")
        # As the Temporal UI sends it.
        await client.temporal.get_workflow_handle(id).execute_update("approve", "call_3")
        await client.result(id)
        with pytest.raises(Rejected, match="has ended"):
            await client.approve(id, "call_2")
    assert (sorted(refunds), mails) == ([1, 3], [1])
    assert list(emu.requests[1].prompt.results[:3]) == [
        "refunded",
        "Not run: it was denied. Too much",
        "refunded",
    ]


async def test_an_early_approval_holds_for_its_arguments_alone(emu, client, refund, refunds):
    emu.script, hold, agent = [asks(1, 2), "done"], emu.hold(), make_agent(refund)
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go")
        await until(hold.reached.is_set)
        with pytest.raises(Rejected, match="No call call_1"):
            await client.approve(id, "call_1")
        await client.approve(id, "call_1", arguments={"amount": 1})
        await client.approve(id, "call_2", arguments={"amount": 1})
        hold.release()
        assert [p.call_id for p in await until(lambda: client.pending(id))] == ["call_2"]
        await client.deny(id, "call_2")
        await client.result(id)
    assert refunds == [1]


async def test_a_timeout_denies_and_a_late_approval_is_refused(emu, client, refund, refunds):
    emu.script = [asks(1), "done"]
    async with make_agent(refund, limits=Limits(approval_timeout=0.2)).conversation() as chat:
        await chat.send("Go")
        with pytest.raises(Rejected, match="already decided: timed out"):
            await client.approve(chat.id, "call_1")
    assert (refunds, list(emu.requests[1].prompt.results)) == ([], ["Not run: nobody approved it in time."])


async def test_an_old_approval_never_fits_a_new_call_with_the_same_id(emu, client, refund, refunds):
    steps = iter([asks(1), *(Say(calls=[Call("fetch", {"n": n, "size": 9_000})]) for n in range(3)), asks(1)])

    def script(prompt):
        return "A summary" if is_summary(prompt) else next(steps)

    emu.script, agent = script, make_agent(refund, fetch, compact_at_tokens=9_000)
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go")
        await until(lambda: client.pending(id))
        await client.approve(id, "call_1")
        (second,) = await until(lambda: client.pending(id))
        await client.approve(id, "call_1")
        assert (await client.pending(id), refunds) == ([second], [1])
        assert not any(
            call.id == "call_1" for message in emu.requests[-1].prompt.messages for call in message.calls
        )
        await client.cancel(id)


async def test_a_sub_agents_call_is_listed_and_approved_through_its_parent(emu, client, refund, refunds):
    child = make_agent(refund)
    emu.script = lambda p: (
        "done"
        if p.step
        else asks(1)
        if "refund" in p.tools
        else Say(calls=[Call(child.name, {"prompt": "Go"})])
    )
    async for event in make_agent(child).stream("Go", id=child.name):
        if event.event == "approval":
            (pending,) = await until(lambda: client.pending(child.name))
            assert pending.run_id == event.run_id != child.name
            await client.approve(child.name, event.data["call_id"])
    assert refunds == [1]


async def test_a_deploy_during_an_approval_changes_nothing_that_was_sent(emu, client, refund, refunds):
    emu.script = [asks(1), Say(calls=[Call("fetch", {"n": 1}), Call("mail", {})]), "done"]
    mail = tool(name="mail")(lambda: "sent")
    old = make_agent(refund, fetch, mail)
    guarded = tool(name="mail", approval=True)(lambda: "sent")
    new = make_agent(guarded, refund, name=old.name, vendor="openai", system_prompt="All new")
    async with serving(client, old):
        id = await client.submit(old.name, "Go")
        await until(lambda: client.pending(id))
    async with serving(client, new):
        await client.approve(id, "call_1")
        assert (await client.result(id)).output == "done"

    sent = {(e.vendor, e.prompt.system, tuple(e.prompt.tools)) for e in emu.requests}
    assert (sent, refunds) == ({("anthropic", SYSTEM, ("refund", "fetch", "mail"))}, [1])
    gone, now_guarded = emu.requests[2].prompt.results
    assert "no longer exists" in gone
    assert "now needs an approval" in now_guarded
    assert_warm(emu.requests)


async def test_a_script_that_rejoins_is_told_of_a_waiting_approval(emu, client, refund, refunds):
    emu.script, agent = [asks(1), "done"], make_agent(refund)
    agent.task_queue = f"{agent.name}{PRIVATE}earlier"
    async with serving(client, agent):
        id = await client.submit(agent.name, "Go", task_queue=agent.task_queue)
        await until(lambda: client.pending(id))
    agent.hooks.on("approval", lambda asked: client.approve(asked.run_id, asked.data["call_id"]))
    assert ((await agent.run("Go", id=id)).output, refunds) == ("done", [1])
