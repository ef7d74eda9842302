"""The benchmark of a whole model, at a tiny size."""

import pytest

import tilewise as tw
from tilewise.bench import timing
from tilewise.bench.cli import main

pytest.importorskip("transformers")

TINY = "--suite model --device cpu --dtype fp32 --seq-len 300 --n-heads 2 --n-heads-kv 1 --d-head 16"


@pytest.fixture
def bench(capsys, monkeypatch):
    """Returns the exit status, and each row from the provider on."""
    monkeypatch.setattr(timing, "_WALL_TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "_ROUNDS", 1)

    def run(flags):
        status = main(f"{TINY} {flags}".split())
        return status, [line.split()[7:] for line in capsys.readouterr().out.splitlines() if line.startswith("causal")]

    return run


def test_it_reports_losses_times_and_peaks(bench):
    status, (ours, theirs) = bench("--only tilewise sdpa")
    assert (status, ours[0], theirs[0]) == (0, "tilewise", "sdpa")
    assert float(ours[1]) == pytest.approx(float(theirs[1]), abs=2e-4)
    assert float(ours[3]) > 0
    assert 0 < float(ours[5]) < float(theirs[5])


def test_it_notices_documents_that_leak(bench, monkeypatch):
    monkeypatch.setattr(tw, "documents", lambda *ids: tw.causal())
    status, (row,) = bench("--only tilewise")
    assert (status, row[:3]) == (1, ["tilewise", "FAILED:", "WrongResultError:"])


@pytest.mark.parametrize("flag", ["--term alibi", "--mask causal", "--mode fwd", "--only cudnn"])
def test_it_refuses_what_a_model_has_no_setting_for(bench, flag):
    status, (row,) = bench(flag)
    assert (status, row[0]) == (1, flag.split()[0])
