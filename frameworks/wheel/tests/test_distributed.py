"""Two processes under `torchrun`, with one cache."""

import json
from pathlib import Path

import pytest
from conftest import run_python

EXAMPLE = Path(__file__).parents[1] / "examples" / "distributed.py"


def train(cache, *flags):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    ]
    printed = run_python(*launcher, EXAMPLE, *flags, NINETOOTH_CACHE_DIR=cache, NINETOOTH_TUNE="on")
    reports = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return sorted(reports, key=lambda report: report["rank"])


def test_they_have_pytorchs_losses_and_tune_each_kernel_once(tmp_path):
    cache, other = tmp_path / "cache", tmp_path / "other"
    cold = train(cache)
    for ours, eager in zip(cold, train(cache, "--eager"), strict=True):
        assert ours["losses"] == pytest.approx(eager["losses"], abs=1e-4)
        assert ours["losses"][-1] < 0.7 * ours["losses"][0]

    bundle = run_python(
        "-c", "import ninetooth; print(ninetooth.export_bundle())", NINETOOTH_CACHE_DIR=cache
    )
    (tmp_path / "bundle.json").write_text(bundle)
    load = "import ninetooth, sys; print(ninetooth.import_bundle(open(sys.argv[1]).read()))"
    configs = int(run_python("-c", load, tmp_path / "bundle.json", NINETOOTH_CACHE_DIR=other))
    assert len(cold) == 2 and 0 < sum(report["tuned"] for report in cold) <= configs
    assert [report["tuned"] for report in train(other)] == [0, 0]
