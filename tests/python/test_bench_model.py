"""The benchmark of a whole model, at a tiny size."""

import pytest
from torch._inductor import config

import tilewise as tw
from tilewise.bench import model

transformers = pytest.importorskip("transformers")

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


def test_flex_starts_afresh_and_only_its_first_mask_has_other_settings(bench, monkeypatch):
    masks, seen = transformers.AttentionMaskInterface._global_mapping, []
    eager = masks["eager"]
    monkeypatch.setitem(model.IMPLEMENTATIONS, "flex", "eager")  # FlexAttention cannot train on a CPU
    monkeypatch.setitem(masks, "eager", lambda **x: seen.append(config.triton.persistent_reductions) or eager(**x))
    monkeypatch.setattr("torch.compiler.reset", lambda: seen.append("reset"))
    _, (row,) = bench("--only flex")
    assert (row.status, seen) == ("ok", ["reset", False, True, True, True])


@pytest.mark.parametrize("flag", ["--term alibi", "--mask causal", "--mode fwd", "--only cudnn"])
def test_it_refuses_what_a_model_has_no_setting_for(bench, flag):
    status, (row,) = bench(flag)
    assert (status, row.note.split()[0]) == (1, flag.split()[0])
