"""The benchmark's steps over a cache are checked, and count the bytes that they need."""

from functools import partial

import pytest
from support.benchmark import SMALL, all_timed, fake_times, is_wrong

import tilewise as tw
from tilewise.bench import serving, timing
from tilewise.bench.steps import STEP_NAMES


@pytest.mark.parametrize(
    ("suite", "flags", "row_count"),
    [
        ("decode", SMALL, 11),
        ("decode_features", f"{SMALL} --d-value 16 --seq-len-q 4", 20),
        ("cpu_decode", SMALL, 6),
        ("fp8_decode", f"{SMALL} --seq-len-q 4", 9),
    ],
)
def test_decode_suites_run_at_small_sizes(bench, suite, flags, row_count):
    status, rows = bench(f"--suite {suite} {flags}")
    assert (status, len(rows)) == (0, row_count)
    assert all_timed(rows)


@pytest.mark.parametrize("flags", ["", "--seq-len-q 3 --page-size 7"])
def test_every_step_is_checked_and_timed(bench, flags):
    names = [name for name in STEP_NAMES if name != "uncached" or not flags]
    status, rows = bench(f"{SMALL} --seq-len 1100 --only tilewise --step {' '.join(names)} {flags}")
    assert (status, len(rows)) == (0, len(names))
    assert all_timed(rows)


@pytest.mark.parametrize(
    ("step", "keys"), [("plain", 400), ("uneven", 300), ("window", 52), ("head_indices", 50), ("mla", 200)]
)
def test_the_rate_of_a_step_counts_the_bytes_that_it_needs(bench, monkeypatch, step, keys):
    monkeypatch.setattr(
        serving, "device_times", lambda calls, *_: {x: timing.Timing(calls[x].count * 0.01, 0) for x in calls}
    )
    _, [row] = bench(f"{SMALL} --step {step} --only tilewise")
    assert row.figures["gb_per_s"] == pytest.approx(keys * 2 * (32 + 32) * 4 / 1e-5 / 1e9, abs=1e-3)


def test_a_peer_is_reported_in_its_fastest_formulation(bench, monkeypatch):
    fake_times(monkeypatch, serving, 1, 5, 4, 2, 3)
    _, (_, peer) = bench(f"{SMALL} --step plain")
    assert (peer.figures["ms"], peer.note) == (2, "tokens first, group as queries")


@pytest.mark.parametrize(
    ("step", "function", "spoilt"),
    [
        ("window", "attention", lambda attention, *qkv, mask=None, **rest: attention(*qkv, **rest)),
        ("append", "append_kv", lambda append, *x, **rest: x[2].isnan().any() and append(*x, **rest)),
    ],
)
def test_a_wrong_step_is_not_timed_and_loses_no_other_row(bench, monkeypatch, step, function, spoilt):
    monkeypatch.setattr(tw, function, partial(spoilt, getattr(tw, function)))
    status, (wrong, other) = bench(f"{SMALL} --step {step} plain --only tilewise")
    assert status == 1 and is_wrong(wrong, "out") and all_timed([other])
