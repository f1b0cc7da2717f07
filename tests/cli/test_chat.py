from tests.cli.apps import HOSTILE, SHOWN
from tests.cli.driving import APP, Process
from tests.support.runs import unique


def test_on_a_terminal_it_streams_asks_and_interrupts_and_a_pipe_can_rejoin(desk):
    id = unique()
    with Process("chat", APP, "--id", id, terminal=True) as chat:
        chat.expect("> ")
        hold = desk.hold(after_start=True)
        chat.type("never finished\n")
        chat.expect("turn")
        chat.type("\x03")
        chat.expect("the turn was interrupted(?s:.*)> ")
        hold.release()

        # What is typed before the question must approve nothing.
        chat.type("refund 1\ny\n")
        chat.expect(r"Approve\? ")
        chat.type("n\n")
        chat.expect("(?i)result: .*denied(?s:.*)> ")

        chat.type("refund 2\n")
        chat.expect(r"Approve\? ")
        chat.type("y\n")
        chat.expect("result: refunded 2(?s:.*)> ")

        script, desk.script = desk.script, [HOSTILE]
        chat.type("say it\n")
        chat.expect("total: (?s:.*)> ")
        desk.script = script
        chat.type("\x04")
        assert chat.wait() == 0
    assert SHOWN in chat.err and "\x1b]0;" not in chat.err
    assert f"To rejoin: warmloop chat {APP} --id {id}" in chat.err

    with Process("chat", APP, "--id", id) as piped:
        piped.type("five\r\n\nsix")
        assert piped.wait() == 0
    earlier = sum(message.role == "user" for message in desk.requests[-3].prompt.messages)
    assert earlier >= 3
    assert piped.out == f"turn {earlier + 1}: five\nturn {earlier + 2}: six\n"
