import pytest


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("support", ['Approving refund {"order_id"', "Refunded $40 for order 17"]),
        ("research", ["module csv", "package json", "package tomllib", "8 model calls"]),
        ("existing_worker", ["Filed with billing"]),
    ],
)
def test_an_example_runs_as_it_stands(workers, name, printed):
    process = workers.spawn(f"examples/{name}.py")
    assert process.wait() == 0, process.log.read_text()
    assert all(words in process.log.read_text() for words in printed), process.log.read_text()
