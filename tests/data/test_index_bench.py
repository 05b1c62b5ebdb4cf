import json

from tests.support.runs import halfstep


def test_bench_index_reports_both_sizes(tmp_path):
    report = tmp_path / "index.json"
    output = halfstep("bench", "index", "--entries=30", "--repeats=1", f"--json={report}").stdout
    small, large = json.loads(report.read_text())["results"]
    assert (small["entries"], large["entries"]) == (30, 300)
    assert 0 < small["cache_bytes"] < large["cache_bytes"]
    assert "first build" in output
