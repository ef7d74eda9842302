"""The benchmark measures what it says, and does not time wrong results."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import tilewise as tw
from tilewise.backends.native import NativeBackend
from tilewise.bench import precompile, providers, serving, speed, timing, visibility
from tilewise.bench.case import Case, Inputs
from tilewise.bench.cli import main
from tilewise.bench.families import FAMILY_NAMES
from tilewise.bench.job import Job
from tilewise.bench.passes import MODE_COSTS, Passes
from tilewise.bench.steps import STEP_NAMES
from tilewise.bench.suites import SUITES

SMALL = "--device cpu --batch 2 --seq-len 200 --n-heads 4 --n-heads-kv 2 --d-head 32"


@pytest.fixture
def bench(capsys, monkeypatch):
    """Runs the command line. Returns its exit status, and the words of each row from the mode on."""
    monkeypatch.setattr(timing, "_WALL_TURN_SECONDS", 0)

    def run(flags):
        status = main(flags.split())
        lines = (line.split() for line in capsys.readouterr().out.splitlines())
        names = *FAMILY_NAMES, *STEP_NAMES
        return status, [words[6:] for words in lines if words and words[0].partition("+")[0] in names]

    return run


@pytest.fixture
def one_round(monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)


def fake_times(monkeypatch, *milliseconds):
    monkeypatch.setattr(speed, "median_milliseconds", lambda calls, device: dict(zip(calls, milliseconds, strict=True)))


def inputs_of(name, length):
    return Inputs.random(
        Case(device="cpu", dtype="fp32", mask=name, batch=1, seq_len=length, n_heads=4, n_heads_kv=2, d_head=1)
    )


@pytest.mark.parametrize("length", [1, 333, 1700])
@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_strips_and_work_agree_with_the_native_mask(name, length, monkeypatch):
    monkeypatch.setattr(visibility, "_ROWS_PER_STRIP", 256)
    inputs = inputs_of(name, length)
    mask = tw.window(None, None) if inputs.family.mask is None else inputs.family.mask
    expected = mask.to_dense(1, 4, length, length)[0]
    visible = torch.zeros(length, length, dtype=torch.bool)
    for queries, keys, strip in visibility.strips(inputs, head=3):
        visible[queries[:, None], keys] = strip
    assert visible.any(1).all()
    assert visible.equal(expected[3])
    tiles = torch.nn.functional.max_pool2d(expected.float(), 128, ceil_mode=True)
    assert visibility.count_work(inputs) == (4 * expected.sum(), tiles.sum())


@pytest.mark.parametrize("name", ["window_1024", "documents_2048"])
def test_the_long_families_are_checked_in_linear_time(name):
    length = 1 << 20
    inputs = inputs_of(name, length)
    inputs = inputs._replace(family=inputs.family._replace(predicate=lambda b, h, q, k: q.numel() * k.numel()))
    assert sum(elements for _, _, elements in visibility.strips(inputs, head=0)) < 8192 * length


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_family_is_checked_and_timed(bench, one_round, dtype):
    status, rows = bench(f"{SMALL} --dtype {dtype} --mode fwd bwd fwd_bwd --mask {' '.join(FAMILY_NAMES)}")
    assert status == 0
    expected = [[mode, name] for mode in ("fwd", "bwd", "fwd_bwd") for name in ("tilewise", "sdpa")]
    assert [row[:2] for row in rows] == expected * len(FAMILY_NAMES)
    assert all(float(row[2]) > 0 for row in rows)


def test_rates_count_visible_elements(bench, monkeypatch):
    fake_times(monkeypatch, 0.001, 0.003)
    _, (forward, peer, backward, _) = bench(f"{SMALL} --mask causal")
    teraflops = 4 * 2 * 4 * 32 * (200 * 201 / 2) / 1e-6 / 1e12
    assert float(forward[3]) == pytest.approx(teraflops, abs=1e-3)
    assert float(backward[3]) == pytest.approx(2.5 * teraflops, abs=1e-3)
    assert float(forward[4]) == pytest.approx(1000 / (2 * 4 * 3), abs=1e-3)
    assert peer[5] == "3.000x"
    assert MODE_COSTS == {"fwd": 1.0, "bwd": 2.5, "fwd_bwd": 3.5}


@pytest.mark.parametrize("layout", ["", "--packed"], ids=["batched", "packed"])
def test_values_of_another_head_dim(bench, monkeypatch, layout):
    fake_times(monkeypatch, 1e-4)
    flags = f"{SMALL} --d-value 8 --mask documents_2048 --only tilewise --mode fwd bwd fwd_bwd {layout}"
    status, rows = bench(flags)
    elements = 2 * 4 * (200 * 201 / 2)  # of one document, since none is shorter than 1,024 tokens
    forward, backward = (flops * elements / 1e-7 / 1e12 for flops in (2 * (32 + 8), 2 * (3 * 32 + 2 * 8)))
    assert status == 0
    assert [float(row[3]) for row in rows] == pytest.approx([forward, backward, forward + backward], rel=5e-3)


def test_a_row_names_the_value_dim_and_the_kernels(one_round, capsys):
    main(f"{SMALL} --d-value 8 --cuda-kernels sm86 --mode fwd --only tilewise".split())
    assert capsys.readouterr().out.splitlines()[-2].split()[:5] == ["causal+sm86", "2", "200", "4/2", "32/8"]


@pytest.mark.parametrize("outside", [None, "sm86"])
@pytest.mark.parametrize("suite", ["", "--suite planning", "--suite memory"], ids=["speed", "planning", "memory"])
@pytest.mark.parametrize("flag", [None, "sm80"])
def test_both_passes_get_the_chosen_kernels(bench, one_round, monkeypatch, flag, suite, outside):
    monkeypatch.delenv("TILEWISE_CUDA_KERNELS", raising=False)
    if outside:
        monkeypatch.setenv("TILEWISE_CUDA_KERNELS", outside)
    seen = set()

    def watch(owner, name):
        function = getattr(owner, name)

        def watched(*args, **kwargs):
            seen.add((name, os.environ.get("TILEWISE_CUDA_KERNELS")))
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    watch(NativeBackend, "forward")
    watch(NativeBackend, "backward")
    watch(tw, "plan")
    bench(f"{suite} {SMALL}" + f" --cuda-kernels {flag}" * bool(flag))
    assert seen == {(name, flag or outside) for name in ["forward", "backward"] + ["plan"] * ("planning" in suite)}
    assert os.environ.get("TILEWISE_CUDA_KERNELS") == outside


def test_each_case_is_compiled_ahead_with_its_own_kernels(monkeypatch):
    monkeypatch.delenv("TILEWISE_CUDA_KERNELS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    seen = {}
    monkeypatch.setattr(
        precompile, "_run_tilewise", lambda case, modes: seen.update({case: os.environ.get("TILEWISE_CUDA_KERNELS")})
    )
    suites = SUITES["sm80"], SUITES["head_dims"]
    precompile.precompile([Job(suite.cases, suite.modes, suite.only, suite.baseline) for suite in suites])
    assert seen == dict.fromkeys(suites[0].cases, "sm80") | dict.fromkeys(suites[1].cases)


def test_tile_rates_are_relative_to_the_baseline(bench, monkeypatch):
    fake_times(monkeypatch, 2.0, 1.0)
    _, (short, long) = bench(f"--suite long {SMALL} --mode fwd --mask full --seq-len 1024")
    assert (short[5:], long[5:]) == ([], ["0.500x", f"{64 / 0.5:.1%}"])


@pytest.mark.parametrize(
    ("suite", "flags", "row_count"),
    [
        ("head_dims", f"{SMALL} --only tilewise", 6),
        ("sm80", f"{SMALL} --only tilewise", 4),
        ("blocks", SMALL, 16),
        ("packed", f"{SMALL} --seq-len 600", 8),
        ("planning", SMALL, 1),
        ("deterministic", SMALL, 22),
        ("long", SMALL, 8),
        ("dynamic", f"{SMALL} --only tilewise", 4),
        ("bias", SMALL, 2),
        ("fp8", SMALL, 6),
        ("terms", SMALL, 32),
        ("balance", f"{SMALL} --mask sink_window head_windows --seq-len-q 200 --only tilewise", 4),
        ("balance", f"{SMALL} --mask full --seq-len-q 50 --only tilewise sdpa", 4),
    ],
)
def test_suites_run_at_small_sizes(bench, one_round, suite, flags, row_count):
    status, rows = bench(f"--suite {suite} {flags}")
    assert (status, len(rows)) == (0, row_count)
    assert all(float(row[2]) > 0 for row in rows)


@pytest.mark.parametrize(
    ("suite", "is_variant"),
    [
        ("packed", lambda options: "cu_seqlens_q" in options),
        ("deterministic", lambda options: options["deterministic"]),
        ("blocks --all-blocks", lambda options: "blocks" in options["mask"].program),
    ],
)
def test_a_variant_is_checked_apart_from_its_baseline(bench, monkeypatch, suite, is_variant):
    attention = tw.attention
    monkeypatch.setattr(tw, "attention", lambda *qkv, **options: attention(*qkv, **options) * (1 + is_variant(options)))
    status, (variant, baseline) = bench(f"--suite {suite} {SMALL} --mask causal_document --mode bwd")
    assert (status, variant[2]) == (1, "FAILED:")
    assert float(baseline[2]) > 0


def test_the_thresholds_skip_the_shares_that_they_are_named_for(bench, one_round):
    status, rows = bench(f"--suite thresholds {SMALL} --batch 1 --seq-len 1024 --n-heads 2 --mask full --mode fwd")
    assert status == 0
    assert [row[-2] for row in rows[1::2]] == ["(75.0%", "(0.0%", "(75.0%"]


@pytest.mark.parametrize(
    ("term", "spoil", "culprit"),
    [
        ("trained_bias", lambda bias, **rest: {"bias": (bias + bias.detach()) / 2, **rest}, "d_bias"),
        ("dynamic", lambda mask, **rest: {"mask": tw.causal(), **rest}, "dq"),
        ("dropout", lambda dropout_seed, **rest: {"dropout_seed": 1, **rest}, "dq"),
    ],
)
def test_a_wrong_term_is_not_timed(bench, monkeypatch, term, spoil, culprit):
    attention = tw.attention
    monkeypatch.setattr(tw, "attention", lambda *qkv, **options: attention(*qkv, **spoil(**options)))
    status, [row] = bench(f"{SMALL} --term {term} --mode bwd")
    assert (status, row[2:5]) == (1, ["FAILED:", "WrongResultError:", culprit])


def test_a_wrong_plan_is_not_timed(bench, monkeypatch):
    plan = tw.plan
    monkeypatch.setattr(tw, "plan", lambda mask, q, k: plan(tw.causal(), q, k))
    status, [row] = bench(f"--suite planning {SMALL}")
    assert (status, row[1]) == (1, "FAILED:")


@pytest.mark.parametrize(
    ("suite", "flags", "row_count"),
    [
        ("decode", SMALL, 11),
        ("decode_features", f"{SMALL} --d-value 16 --seq-len-q 4", 20),
        ("cpu_decode", SMALL, 6),
        ("fp8_decode", f"{SMALL} --seq-len-q 4", 9),
    ],
)
def test_decode_suites_run_at_small_sizes(bench, one_round, suite, flags, row_count):
    status, rows = bench(f"--suite {suite} {flags}")
    assert (status, len(rows)) == (0, row_count)
    assert all(float(row[2]) > 0 for row in rows)


@pytest.mark.parametrize("flags", ["", "--seq-len-q 3 --page-size 7"])
def test_every_step_is_checked_and_timed(bench, one_round, flags):
    names = [name for name in STEP_NAMES if name != "uncached" or not flags]
    status, rows = bench(f"{SMALL} --seq-len 1100 --only tilewise --step {' '.join(names)} {flags}")
    assert (status, len(rows)) == (0, len(names))
    assert all(float(row[2]) > 0 for row in rows)


@pytest.mark.parametrize(
    ("step", "keys"), [("plain", 400), ("uneven", 300), ("window", 52), ("head_indices", 50), ("mla", 200)]
)
def test_the_rate_of_a_step_counts_the_bytes_that_it_needs(bench, monkeypatch, step, keys):
    monkeypatch.setattr(serving, "median_milliseconds", lambda calls, *_: {x: calls[x].count * 0.01 for x in calls})
    _, [row] = bench(f"{SMALL} --step {step} --only tilewise")
    assert float(row[3]) == pytest.approx(keys * 2 * (32 + 32) * 4 / 1e-5 / 1e9, abs=1e-3)


def test_a_peer_is_reported_in_its_fastest_formulation(bench, monkeypatch):
    monkeypatch.setattr(
        serving, "median_milliseconds", lambda calls, *_: dict(zip(calls, (1, 5, 4, 2, 3), strict=True))
    )
    _, (_, peer) = bench(f"{SMALL} --step plain")
    assert " ".join(peer[5:]) == "2.000x 50.0% (tokens first, group as queries)"


@pytest.mark.parametrize(
    ("step", "function", "spoilt"),
    [
        ("window", "attention", lambda attention, *qkv, mask=None, **rest: attention(*qkv, **rest)),
        ("append", "append_kv", lambda append, *x, **rest: x[2].isnan().any() and append(*x, **rest)),
    ],
)
def test_a_wrong_step_is_not_timed_and_loses_no_other_row(bench, one_round, monkeypatch, step, function, spoilt):
    monkeypatch.setattr(tw, function, partial(spoilt, getattr(tw, function)))
    status, (wrong, other) = bench(f"{SMALL} --step {step} plain --only tilewise")
    assert (status, wrong[2:4]) == (1, ["FAILED:", "WrongResultError:"])
    assert float(other[2]) > 0


@pytest.mark.parametrize("flags", ["--dtype e4m3 --mode fwd", "--dtype bf16 --kv-dtype e5m2 --step plain"])
def test_a_wrong_descale_is_not_timed(bench, monkeypatch, flags):
    attention = tw.attention
    monkeypatch.setattr(tw, "attention", lambda *qkv, **options: attention(*qkv, **options) * 1.1)
    status, [row] = bench(f"{SMALL} {flags}")
    assert (status, row[2:4]) == (1, ["FAILED:", "WrongResultError:"])


def test_the_table_of_errors_tells_quantizing_from_the_kernel(capsys):
    assert main(f"--suite cpu_errors {SMALL} --batch 1 --seq-len 64".split()) == 0
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    rms = {tuple(row[:3]): [float(cell.split()[0]) for cell in row[3:]] for row in rows[1:]}
    assert len(rms) == 21
    total, kernel, *_ = rms["e4m3", "e4m3", "fp32"]
    assert kernel < 1e-6 < rms["bf16", "bf16", "fp32"][0] < total < rms["e5m2", "e5m2", "fp32"][0] < 0.1


def test_contestants_rotate(monkeypatch):
    monkeypatch.setattr(timing, "_WALL_TURN_SECONDS", 0)
    turns = []
    timing.median_milliseconds({name: lambda name=name: turns.append(name) for name in "abc"}, "cpu")
    assert "".join(turns).startswith("abcbcacab")


def one_key_too_many(q, k, v):
    return tw.attention(q, k, v, mask=tw.window(None, 1))


def halved_dk(q, k, v):
    return tw.attention(q, (k + k.detach()) / 2, v, mask=tw.causal())


def nan_outside_the_sample(q, k, v):
    return tw.attention(q, k, v, mask=tw.causal()).index_fill(0, torch.tensor([0]), torch.nan)


@pytest.mark.parametrize(
    ("attend", "mode", "culprit"),
    [(one_key_too_many, "fwd", "out"), (halved_dk, "bwd", "dk"), (nan_outside_the_sample, "fwd", "out")],
)
@pytest.mark.parametrize(("name", "verdict", "exit_status"), [("tilewise", "FAILED:", 1), ("sdpa", "skipped:", 0)])
def test_a_wrong_result_is_not_timed(bench, monkeypatch, attend, mode, culprit, name, verdict, exit_status):
    monkeypatch.setitem(providers.PROVIDERS, name, lambda case, inputs: Passes(attend, inputs, heads_first=False))
    status, (wrong, other) = bench(f"{SMALL} --mode {mode}")
    assert status == exit_status
    assert wrong[:5] == [mode, name, verdict, "WrongResultError:", culprit]
    assert float(other[2]) > 0


@pytest.mark.parametrize("peer", ["cudnn", "flash"])
def test_a_missing_peer_is_skipped_with_the_reason(bench, peer):
    status, rows = bench(f"{SMALL} --mode fwd --only tilewise {peer}")
    assert status == 0
    assert " ".join(rows[0]) == f"fwd {peer} skipped: it needs a GPU"


def test_flash_gets_the_layout_that_it_need_not_copy(bench, one_round, monkeypatch):
    monkeypatch.setattr(providers, "_require_gpu", lambda case: None)
    attention, tokens_first = providers.scaled_dot_product_attention, set()

    def watched(*tensors, **options):
        tokens_first.update(x.transpose(1, 2).is_contiguous() for x in tensors)
        return attention(*tensors, **options)

    monkeypatch.setattr(providers, "scaled_dot_product_attention", watched)
    _, rows = bench(f"{SMALL} --only flash")
    assert [float(row[2]) > 0 for row in rows] == [True, True]
    assert tokens_first == {True}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.any_family
def test_memory_suite_sees_an_allocation(bench, monkeypatch, device):
    flags = f"--suite memory --device {device} --seq-len 2048 --n-heads 2 --mode fwd"
    _, [frugal] = bench(flags)
    attention = tw.attention

    def wasteful(q, k, v, **options):
        _scores = q.new_empty(8_000_000, dtype=torch.uint8)
        return attention(q, k, v, **options)

    monkeypatch.setattr(tw, "attention", wasteful)
    status, [row] = bench(flags)
    assert status == 0
    assert float(row[-1]) - float(frugal[-1]) == pytest.approx(8, abs=0.02)


@pytest.mark.parametrize("step", [False, True], ids=["passes", "step"])
def test_tuning_suite(step, monkeypatch, capsys):
    monkeypatch.setattr("tilewise._trials._Trials.seconds", lambda _, config, runs: 1e-3 / (1 + config.tile_keys))
    cases = SUITES["tuning"].cases[-1:] if step else SUITES["tuning"].cases[:1]
    monkeypatch.setitem(SUITES, "tuning", SUITES["tuning"]._replace(cases=cases))
    assert main(["--suite", "tuning", *SMALL.split()]) == 0
    assert capsys.readouterr().out.count("x (tiles of") == (1 if step else 2)


def test_startup_suite_runs_from_the_command_line(tmp_path):
    command = [sys.executable, "-m", "tilewise.bench", "--suite", "startup", *SMALL.split()]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert f"PyTorch {torch.__version__}" in output
    assert [line.split()[6] for line in output.splitlines()[-3:-1]] == ["fwd", "bwd"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq-len 0", "not a positive integer"),
        ("--n-heads 4 --n-heads-kv 3", "--n-heads-kv is 3"),
        ("--seq-len-q 7", "expected --mask full"),
        ("--packed", "--packed is set with the mask causal"),
        ("--packed --all-blocks --mask causal_document", "both set"),
        ("--term dynamic --mask full", "expected --mask causal"),
        ("--term alibi --exact", "--exact is set with the term alibi"),
        ("--page-size 16", "expected --step"),
        ("--step plain --mask full", "a step brings its own mask"),
        ("--step plain --mode bwd", "expected fwd"),
        ("--dtype e4m3", "float8 has no backward pass"),
        ("--step plain --suite cpu", "expected a decode suite"),
    ],
)
def test_bad_flags_are_named(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert message in capsys.readouterr().err
