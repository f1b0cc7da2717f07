import gzip
import json

import pytest

from benchmarks.cost import FIVE_MINUTES, POLICIES, Policy, Trace, bill_trace, fixed, main


def conversation(*starts, ends_turn=False, tokens=1000):
    """Each request adds 100 tokens to the one before."""
    return {
        "requests": [
            {
                "start_s": start,
                "input": tokens + 100 * index,
                "reusable": tokens + 100 * (index - 1) if index else 0,
                "ends_turn": ends_turn,
            }
            for index, start in enumerate(starts)
        ]
    }


def lines(*conversations):
    return "".join(json.dumps(each) + "\n" for each in conversations).encode()


def bill(policy, *starts, **options):
    return bill_trace(Trace.model_validate(conversation(*starts, **options)), policy, 0.1)


@pytest.mark.parametrize(
    ("policy", "gap", "cost"),
    [
        ("5m", 300, 1250 + 100 + 125),
        ("5m", 301, 1250 + 1375),
        ("1h", 3600, 2000 + 100 + 200),
        ("1h", 3601, 2000 + 2200),
        ("never expires", 10**6, 1250 + 100 + 125),
    ],
)
def test_a_request_reads_only_while_the_entry_lives(policy, gap, cost):
    assert bill(POLICIES[policy], 0, gap).cost == pytest.approx(cost)


@pytest.mark.parametrize(
    ("gap", "pings", "second"), [(285, 0, 225), (286, 1, 225), (870, 2, 225), (871, 2, 1375)]
)
def test_pings_renew_the_entry_and_are_paid_for_after_the_last_request(gap, pings, second):
    result = bill(Policy(FIVE_MINUTES, fixed(tool=2, turn=0)), 0, gap)
    assert result.pings == pings + 2
    assert result.cost == pytest.approx(1250 + pings * 100 + second + 2 * 110)


def test_a_policy_sees_only_the_pauses_that_have_ended():
    shown = []

    def limit(traits, tier, tokens, wait, pauses):
        shown.append((tokens, wait, pauses.turn))
        return 0

    bill(Policy(FIVE_MINUTES, limit), 0, 400, 900, ends_turn=True)
    assert shown == [(1000, "turn", ()), (1100, "turn", (400,)), (1200, "turn", (400, 500))]


@pytest.mark.parametrize(("pings", "last"), [(0, 3600), (11, 300)], ids=["expires", "kept warm"])
def test_auto_moves_to_an_hour_only_after_an_expiry(pings, last):
    lifetimes = []

    def limit(traits, tier, *rest):
        lifetimes.append(tier.seconds)
        return pings

    bill(Policy(None, limit), *range(0, 30_000, 3000), ends_turn=True)
    assert (lifetimes[0], lifetimes[-1]) == (300, last)


def test_auto_chooses_again_after_a_compaction_and_a_new_lifetime_reads_nothing():
    def cost(reusable):
        slow = conversation(*range(0, 30_000, 3000), ends_turn=True)
        slow["requests"].append({"start_s": 27_010, "input": 1000, "reusable": reusable, "ends_turn": True})
        return bill_trace(Trace.model_validate(slow), Policy(None, fixed(tool=0, turn=11)), 0.1).cost

    assert cost(900) - cost(1000) == pytest.approx(1000 * (2 - 0.1))


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("traces.jsonl", bytes),
        ("traces.jsonl.gz", gzip.compress),
        ("windows.jsonl", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n")),
        ("floats.jsonl", lambda text: text.replace(b"1000", b"1000.0")),
    ],
)
def test_the_last_line_is_each_policys_waste(tmp_path, capsys, name, encode):
    (tmp_path / name).write_bytes(encode(lines(conversation(0, 400))))
    main([str(tmp_path / name)])
    waste = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert list(waste) == ["5m", "1h", "default", "auto"]
    assert waste["5m"] == [1.0, 1.0, 1.0]
    assert waste["1h"] == pytest.approx([825 / 1150, 825 / 1200, 825 / 1225], abs=1e-4)
    assert waste["default"][0] == pytest.approx((100 + 3 * 110) / 1150, abs=1e-4)


def test_the_parts_divide_the_traces_and_keep_forks_together(tmp_path, capsys):
    forks = [conversation(0, gap, tokens=tokens) for tokens in range(1000, 1030) for gap in (400, 900)]
    (tmp_path / "t.jsonl").write_bytes(lines(*forks))
    sizes = []
    for part in ("fit", "held-out"):
        main([str(tmp_path / "t.jsonl"), "--part", part])
        sizes.append(int(capsys.readouterr().out.split()[0]))
    assert sum(sizes) == 60
    parts = [Trace.model_validate(fork).part for fork in forks]
    assert parts[::2] == parts[1::2]


GOOD = lines(conversation(0, 400))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", None, "No such file"),
        ("t.jsonl", b"\n", "no conversations"),
        ("t.jsonl", GOOD + b"{oops\n", "line 2: Invalid JSON"),
        ("t.jsonl", GOOD.decode().encode("utf-16"), "UTF-8"),
        ("t.jsonl.gz", GOOD, "Not a gzipped file"),
        ("t.jsonl.gz", gzip.compress(GOOD, mtime=0)[:-12], "ended before"),
        ("t.jsonl", lines(conversation()), "requests: List should have at least 1"),
        ("t.jsonl", lines(conversation(0, float("nan"))), "requests.1.start_s"),
        ("t.jsonl", lines(conversation(400, 0)), "requests.1 starts before"),
        ("t.jsonl", GOOD.replace(b'"reusable": 1000', b'"reusable": 1001'), "requests.1 reuses more"),
        ("t.jsonl", lines(conversation(0, 10)), "waste is undefined"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_an_error_that_names_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / name)])
