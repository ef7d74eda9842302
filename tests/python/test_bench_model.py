"""The benchmark of a whole model, at a tiny size."""

import pytest

import tilewise as tw

pytest.importorskip("transformers")

TINY = "--suite model --device cpu --dtype fp32 --seq-len 300 --n-heads 2 --n-heads-kv 1 --d-head 16"


@pytest.fixture
def bench(bench):
    return lambda flags: bench(f"{TINY} {flags}")


def test_it_reports_losses_times_and_peaks(bench):
    status, (ours, theirs) = bench("--only tilewise sdpa")
    assert (status, ours.provider, theirs.provider) == (0, "tilewise", "sdpa")
    assert ours.figures["loss"] == pytest.approx(theirs.figures["loss"], abs=2e-4)
    assert ours.figures["speedup"] == theirs.figures["ms"] / ours.figures["ms"]
    assert 0 < ours.figures["peak_mb"] < theirs.figures["peak_mb"]


def test_it_notices_documents_that_leak(bench, monkeypatch):
    monkeypatch.setattr(tw, "documents", lambda *ids: tw.causal())
    status, (row,) = bench("--only tilewise")
    assert (status, row.status) == (1, "failed")
    assert row.note.startswith("WrongResultError")


@pytest.mark.parametrize("flag", ["--term alibi", "--mask causal", "--mode fwd", "--only cudnn"])
def test_it_refuses_what_a_model_has_no_setting_for(bench, flag):
    status, (row,) = bench(flag)
    assert (status, row.note.split()[0]) == (1, flag.split()[0])
