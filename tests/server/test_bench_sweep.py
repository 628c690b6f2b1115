import json

import pytest

from serving import run_spillgate
from spillgate.server.cli import flags
from spillgate.server.cli.bench.client import Trace
from spillgate.server.cli.bench.grid import COMPARISONS, MEASURES, Cell, Grid, winner
from spillgate.server.cli.bench.plots import Canvas
from spillgate.server.cli.bench.report import Objective, summarize
from spillgate.server.cli.bench.runs import Run
from spillgate.server.cli.bench.workloads import WORKLOADS
from spillgate.server.config import ServerConfig


def cell(context, *seconds, error=None):
    """Each side takes that long for two tokens."""
    runs = (
        Run("", WORKLOADS["single"], [Trace([each / 2, each], 9, 2), Trace([each / 2, each], 9, 2, error)], each)
        for each in seconds
    )
    return Cell(context, 1, tuple(summarize(run, Objective()) for run in runs))


def test_a_lead_above_one_means_that_the_first_side_is_better():
    assert [cell(8, 1, 2).lead(measure) for measure in MEASURES] == [2, 2, 2]
    assert [cell(8, 1, 2, error="broken").lead(measure) for measure in MEASURES] == [None] * 3
    assert list(map(winner, [2, 1.02, 0.98, 0.5, None])) == [0, None, None, 1, None]


def test_a_line_is_drawn_only_where_the_winner_changes(tmp_path):
    canvas = Canvas(str(tmp_path / "map.png"))
    canvas.draw_grid(Grid(("on", "off"), [cell(8, 1, 3), cell(16, 1, 2), cell(32, 2, 1)]))
    for axes in canvas._figure.axes:
        assert [line.get_xydata().tolist() for line in axes.lines] == [[[1.5, -0.5], [1.5, 0.5]]]
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "field", "given"),
    [
        ("chunking", "max_num_batched_tokens", 40),
        ("spill", "kv_offloading_size", 9),
        ("speculation", "speculative_config", {"model": "drafter"}),
    ],
)
def test_the_sides_differ_in_the_feature_alone(name, field, given):
    arguments = COMPARISONS[name].server_flags(1024, 4, [f"--{field}", json.dumps(given)])
    on, off = (vars(flags.parse(ServerConfig, ["model", *each], command="serve")) for each in arguments)
    assert on[field] == given
    assert [key for key in on if on[key] != off[key]] == [field]


def test_a_sweep_starts_its_servers_and_finds_the_spilled_pages(model_folder):
    # This vocabulary takes about five tokens for a word.
    arguments = "--contexts", 4, 64, "--concurrency", 2, "--serve-args", "--num-gpu-blocks-override 48"
    result = run_spillgate("bench", "sweep", "spill", "--model", model_folder, *arguments, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    short, long = json.loads(result.stdout)["cells"]
    spill, recompute = long["results"]
    assert (short["context"], long["context"], spill["succeeded"], recompute["succeeded"]) == (4, 64, 4, 4)
    assert spill["cached_share_by_tier"]["host"] > 0.2
    assert "host" not in recompute["cached_share_by_tier"]


def test_running_servers_get_the_same_load(server):
    before = server.metric("vllm:request_success_total", finished_reason="length")
    arguments = "--urls", server.url, server.url, "--contexts", "0.01k", "--concurrency", 1, "--rounds", 2
    result = run_spillgate("bench", "sweep", "chunking", *arguments)
    assert result.returncode == 0, result.stderr
    assert "chunked prefill vs whole prefill" in result.stdout
    assert server.metric("vllm:request_success_total", finished_reason="length") - before == 2 * (1 + 2 * 2)
