from tests.chaos.storm import storm


async def test_runs_survive_kills_a_server_restart_and_vendor_faults(tmp_path):
    counts, problems = await storm(tmp_path, runs=12, seed=1, timeout=170, vendors=("anthropic",))
    assert problems == []
    assert min(counts["worker kills"], counts["server restarts"], counts["requests resent"]) >= 1
