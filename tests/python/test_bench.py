"""The benchmark measures what it says, and does not time wrong results."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.benchmark import SMALL, all_timed, fake_times, is_wrong

import tilewise as tw
from tilewise.backends.native import NativeBackend
from tilewise.bench import cli, precompile, providers, serving, speed, table, timing, visibility
from tilewise.bench.case import Case, Inputs
from tilewise.bench.cli import main
from tilewise.bench.families import FAMILY_NAMES
from tilewise.bench.job import Job
from tilewise.bench.passes import MODE_COSTS, Passes
from tilewise.bench.request import requested
from tilewise.bench.results import Results
from tilewise.bench.suites import SUITES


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
def test_every_family_is_checked_and_timed(bench, dtype):
    status, rows = bench(f"{SMALL} --dtype {dtype} --mode fwd bwd fwd_bwd --mask {' '.join(FAMILY_NAMES)}")
    assert status == 0
    expected = [[mode, name] for mode in ("fwd", "bwd", "fwd_bwd") for name in ("tilewise", "sdpa")]
    assert [[row.mode, row.provider] for row in rows] == expected * len(FAMILY_NAMES)
    assert all_timed(rows)


def test_rates_count_visible_elements(bench, monkeypatch):
    fake_times(monkeypatch, speed, 0.001, 0.003)
    _, (forward, peer, backward, _) = bench(f"{SMALL} --mask causal")
    teraflops = 4 * 2 * 4 * 32 * (200 * 201 / 2) / 1e-6 / 1e12
    assert forward.figures["tflops"] == pytest.approx(teraflops, abs=1e-3)
    assert backward.figures["tflops"] == pytest.approx(2.5 * teraflops, abs=1e-3)
    assert forward.figures["ns_per_tile"] == pytest.approx(1000 / (2 * 4 * 3), abs=1e-3)
    assert forward.figures["speedup"] == peer.figures["relative_time"] == pytest.approx(3)
    size = 2 * 200 * (4 + 2 + 2 + 4) * 32 * 4
    assert (forward.figures["gb_per_s"], backward.figures["gb_per_s"]) == pytest.approx((size / 1e3, 2 * size / 1e3))
    assert MODE_COSTS == {"fwd": 1.0, "bwd": 2.5, "fwd_bwd": 3.5}


@pytest.mark.parametrize("layout", ["", "--packed"], ids=["batched", "packed"])
def test_values_of_another_head_dim(bench, monkeypatch, layout):
    fake_times(monkeypatch, speed, 1e-4)
    flags = f"{SMALL} --d-value 8 --mask documents_2048 --only tilewise --mode fwd bwd fwd_bwd {layout}"
    status, rows = bench(flags)
    elements = 2 * 4 * (200 * 201 / 2)  # of one document, since none is shorter than 1,024 tokens
    forward, backward = (flops * elements / 1e-7 / 1e12 for flops in (2 * (32 + 8), 2 * (3 * 32 + 2 * 8)))
    assert status == 0
    assert [row.figures["tflops"] for row in rows] == pytest.approx([forward, backward, forward + backward], rel=5e-3)


@pytest.mark.parametrize(
    ("flags", "elements"),
    [
        ("--no-causal --seq-len 3 --seq-len-kv 10", 30),
        ("--causal --seq-len 3 --seq-len-kv 10", 8 + 9 + 10),
        ("--seq-len 10 --seq-len-q 3 --window-size 9", 8 + 9 + 9),
        ("--seq-len 4 --window-size 2", 1 + 2 + 2 + 2),
    ],
)
def test_the_flags_for_lengths_and_windows(bench, monkeypatch, flags, elements):
    fake_times(monkeypatch, speed, 1e-9)
    _, [row] = bench(f"{SMALL} --mode fwd --only tilewise {flags}")
    assert row.figures["tflops"] == pytest.approx(4 * 2 * 4 * 32 * elements)


def test_peak_memory_shows_who_stores_the_scores(bench):
    _, (ours, plain) = bench(f"{SMALL} --seq-len 1000 --mode fwd --only tilewise plain")
    out, scores = 2 * 1000 * 4 * 32 * 4 / 1e6, 2 * 4 * 1000 * 1000 * 4 / 1e6
    assert out <= ours.figures["peak_mb"] < scores / 4 < scores < plain.figures["peak_mb"]


@pytest.mark.parametrize(("size", "copies"), [(100, 1), (99, 2), (30, 4), (0.001, 128)])
def test_a_gpu_gets_twice_its_l2_of_inputs(monkeypatch, size, copies):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=50 * 10**6))
    assert timing.copies_to_outgrow_l2(int(size * 10**6), "cuda") == copies


@pytest.mark.parametrize(("module", "mode"), [(speed, "fwd"), (speed, "bwd"), (serving, "decode")])
def test_calls_go_round_the_copies_of_their_inputs(bench, monkeypatch, module, mode):
    attention, keys = tw.attention, set()
    monkeypatch.setattr(tw, "attention", lambda *x, **rest: keys.add(x[1].data_ptr()) or attention(*x, **rest))
    monkeypatch.setattr(module, "copies_to_outgrow_l2", lambda size, device: 3)
    _, rows = bench(f"{SMALL} --mode {mode} --only tilewise")
    assert all_timed(rows) and len(keys) == 3


def test_a_row_names_the_value_dim_and_the_kernels(bench, capsys):
    bench(f"{SMALL} --d-value 8 --cuda-kernels sm86 --mode fwd --only tilewise")
    assert capsys.readouterr().out.splitlines()[-2].split()[:5] == ["causal+sm86", "2", "200", "4/2", "32/8"]


@pytest.mark.parametrize("outside", [None, "sm86"])
@pytest.mark.parametrize("suite", ["", "--suite planning", "--suite memory"], ids=["speed", "planning", "memory"])
@pytest.mark.parametrize("flag", [None, "sm80"])
def test_both_passes_get_the_chosen_kernels(bench, monkeypatch, flag, suite, outside):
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


@pytest.mark.parametrize(("step", "modes"), [(None, {"fwd"}), (None, {"fwd", "bwd"}), ("plain", {"fwd"})])
def test_compiling_ahead_runs_each_pass(monkeypatch, step, modes):
    attention, seen = tw.attention, set()
    monkeypatch.setattr(tw, "attention", lambda *qkv, **options: seen.add("fwd") or attention(*qkv, **options))
    monkeypatch.setattr(NativeBackend, "backward", lambda *_: seen.add("bwd"))
    precompile._run_tilewise(replace(SUITES["cpu"].cases[0], mask="causal", seq_len=8, step=step), modes)
    assert seen == modes


@pytest.mark.parametrize("name", SUITES)
def test_every_suite_is_valid_as_it_stands(name):
    [(suite, job)] = requested(cli._parser().parse_args(["--suite", name])).values()
    assert table.COLUMNS[suite.measurement.charted].heading in table.Table(job, suite.measurement.columns).heading


def test_gpu_check_runs_every_gpu_suite():
    script = (Path(__file__).resolve().parents[2] / "scripts" / "gpu-check").read_text()
    listed = re.search(r"^suites=\((.*?)\)", script, re.MULTILINE | re.DOTALL)[1].split()
    assert sorted(listed) == sorted(name for name, suite in SUITES.items() if suite.cases[0].device == "cuda")


@pytest.mark.parametrize(("given", "seconds"), [("", 900), ("70", 70)])
def test_gpu_check_allows_time_for_each_suite(tmp_path, given, seconds):
    (tmp_path / "timeout").symlink_to(shutil.which("echo"))
    script = Path(__file__).resolve().parents[2] / "scripts" / "gpu-check"
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STEP_TIMEOUT": given}
    output = subprocess.check_output([script, "dense", "masks", "model"], env=variables, text=True)
    assert re.search(f" {seconds} python3 -m tilewise.bench .* --suite dense masks model\n", output)


def test_each_case_is_compiled_ahead_with_its_own_kernels(monkeypatch):
    monkeypatch.delenv("TILEWISE_CUDA_KERNELS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    seen = {}
    monkeypatch.setattr(
        precompile, "_run_tilewise", lambda case, modes: seen.update({case: os.environ.get("TILEWISE_CUDA_KERNELS")})
    )
    suites = SUITES["sm80"], SUITES["head_dims"]
    precompile.precompile([Job(suite.cases, suite.modes, suite.only, suite.partner) for suite in suites])
    assert seen == dict.fromkeys(suites[0].cases, "sm80") | dict.fromkeys(suites[1].cases)


def test_a_large_host_does_not_compile_every_case_at_once(monkeypatch, capsys):
    monkeypatch.setattr(os, "cpu_count", lambda: 224)
    monkeypatch.setattr(precompile, "_run_tilewise", lambda case, modes: None)
    suite = SUITES["dense"]
    precompile.precompile([Job(suite.cases, suite.modes, suite.only, suite.partner)])
    assert "in 16 workers" in capsys.readouterr().out


def test_tile_rates_are_relative_to_the_partner(bench, monkeypatch):
    fake_times(monkeypatch, speed, 2.0, 1.0)
    _, (short, long) = bench(f"--suite long {SMALL} --mode fwd --mask full --seq-len 1024")
    assert "relative_time" not in short.figures
    assert (long.figures["relative_time"], long.figures["relative_tile_rate"]) == pytest.approx((0.5, 64 / 0.5))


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
        ("fp8", f"{SMALL} --only tilewise", 6),
        ("terms", SMALL, 32),
        ("balance", f"{SMALL} --mask sink_window head_windows --seq-len-q 200 --only tilewise", 4),
        ("balance", f"{SMALL} --mask full --seq-len-q 50 --only tilewise sdpa", 4),
    ],
)
def test_suites_run_at_small_sizes(bench, suite, flags, row_count):
    status, rows = bench(f"--suite {suite} {flags}")
    assert (status, len(rows)) == (0, row_count)
    assert all_timed(rows)


@pytest.mark.parametrize(
    ("suite", "is_variant"),
    [
        ("packed", lambda options: "cu_seqlens_q" in options),
        ("deterministic", lambda options: options["deterministic"]),
        ("blocks --all-blocks", lambda options: "blocks" in options["mask"].program),
    ],
)
def test_a_variant_is_checked_apart_from_its_partner(bench, monkeypatch, suite, is_variant):
    attention = tw.attention
    monkeypatch.setattr(tw, "attention", lambda *qkv, **options: attention(*qkv, **options) * (1 + is_variant(options)))
    status, (partner, variant) = bench(f"--suite {suite} {SMALL} --mask causal_document --mode bwd")
    assert (status, variant.status, partner.status) == (1, "failed", "ok")


def test_the_dense_suite_ends_with_the_mean_and_the_worst_of_each_pass(bench, monkeypatch, capsys, tmp_path):
    """Its own cases, but for the device and the sizes. PyTorch's CPU kernel stands in for cuDNN."""
    cases = [replace(case, seq_len=case.seq_len % 127) for case in SUITES["dense"].cases]
    monkeypatch.setitem(SUITES, "dense", SUITES["dense"]._replace(cases=cases))
    monkeypatch.setitem(providers.PROVIDERS, "cudnn", providers.pytorch.sdpa)

    def times(calls, *_):
        slow = {(case, name): name == "cudnn" and case.seq_len != 12345 % 127 for case, name in calls}
        return {contestant: timing.Timing(1.0 + is_slow, 0.0) for contestant, is_slow in slow.items()}

    monkeypatch.setattr(speed, "device_times", times)
    status, rows = bench(f"--suite dense --device cpu --dtype fp32 --batch 1 --output {tmp_path} --formats json")
    worst = "worst 1.000x (full, batch 1, length 26, heads 16, dim 128, fp32)"
    assert status == 0
    assert capsys.readouterr().out.splitlines()[-3:-1] == [
        f"tilewise over cudnn, fp32 dense, {mode}: geometric mean {2 ** (26 / 28):.3f}x in 28 of 28 cases; {worst}"
        for mode in ("fwd", "bwd")
    ]
    assert Results.load(tmp_path / "dense.json").rows == rows


def test_the_thresholds_skip_the_shares_that_they_are_named_for(bench):
    status, rows = bench(f"--suite thresholds {SMALL} --batch 1 --seq-len 1024 --n-heads 2 --mask full --mode fwd")
    assert status == 0
    assert [row.note for row in rows[1::2]] == ["75.0% skipped", "0.0% skipped", "75.0% skipped"]


def test_a_back_end_that_drops_nothing_claims_no_skipped_tiles(bench):
    _, (native, reference) = bench(f"{SMALL} --term skip_most --mode fwd --only tilewise reference")
    assert native.note.endswith("% skipped") and (reference.status, reference.note) == ("ok", "")


def test_a_refusal_keeps_its_list_of_what_is_expected(bench):
    status, [row] = bench(f"{SMALL} --out-dtype bf16 --mode fwd")
    assert status == 1 and "these combinations: q, k, v float32 -> out float32 | q, k, v bfloat16" in row.note


def test_a_mode_named_twice_counts_once(bench):
    _, rows = bench(f"{SMALL} --mode fwd bwd fwd --only tilewise")
    assert [row.mode for row in rows] == ["fwd", "bwd"]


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
    assert status == 1 and is_wrong(row, culprit)


def test_a_wrong_plan_is_not_timed(bench, monkeypatch):
    plan = tw.plan
    monkeypatch.setattr(tw, "plan", lambda mask, q, k: plan(tw.causal(), q, k))
    status, [row] = bench(f"--suite planning {SMALL}")
    assert status == 1 and is_wrong(row, "out")


@pytest.mark.parametrize("flags", ["--dtype e4m3 --mode fwd", "--dtype bf16 --kv-dtype e5m2 --step plain"])
def test_a_wrong_descale_is_not_timed(bench, monkeypatch, flags):
    attention = tw.attention
    monkeypatch.setattr(tw, "attention", lambda *qkv, **options: attention(*qkv, **options) * 1.1)
    status, [row] = bench(f"{SMALL} {flags}")
    assert status == 1 and is_wrong(row, "out")


def test_the_table_of_errors_tells_quantizing_from_the_kernel(bench):
    status, rows = bench(f"--suite cpu_errors {SMALL} --batch 1 --seq-len 64")
    assert (status, len(rows)) == (0, 2 * 21)
    errors = {(x.case.dtype, x.case.kv_dtype, x.case.out_dtype): x.figures for x in rows if x.note == "normal"}
    bf16, e4m3, e5m2 = (errors[dtype, None, "fp32"] for dtype in ("bf16", "e4m3", "e5m2"))
    assert e4m3["kernel_rms"] < 1e-6 < bf16["total_rms"] < e4m3["total_rms"] < e5m2["total_rms"] < 0.1


def test_contestants_rotate():
    turns = []
    timing.device_times({name: lambda name=name: turns.append(name) for name in "abc"}, "cpu", turn_ms=1e-9)
    assert "".join(turns).startswith("abcbcacab")


def test_a_gpu_turn_has_as_many_calls_as_fill_it(monkeypatch):
    turns, milliseconds = [], iter([2, 2.0, 2.2, 1.8, 2.0, 9.0, 2.0])

    def seconds_per_call(call, repeats, device):
        turns.append((repeats, device.type))
        return next(milliseconds) / 1e3

    monkeypatch.setattr(timing, "seconds_per_call", seconds_per_call)
    assert timing.device_times({"a": print}, "cuda", turn_ms=20)["a"] == pytest.approx((2, (9 - 1.8) / 2))
    assert turns == [(1, "cuda")] + [(10, "cuda")] * 6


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
@pytest.mark.parametrize(("name", "verdict", "exit_status"), [("tilewise", "failed", 1), ("sdpa", "wrong", 0)])
def test_a_wrong_result_is_not_timed(bench, monkeypatch, attend, mode, culprit, name, verdict, exit_status):
    monkeypatch.setitem(providers.PROVIDERS, name, lambda case, inputs: Passes(attend, inputs, heads_first=False))
    status, rows = bench(f"{SMALL} --mode {mode}")
    wrong, other = sorted(rows, key=lambda row: row.provider != name)
    assert (status, wrong.status, wrong.figures) == (exit_status, verdict, {})
    assert f"{culprit} has relative error" in wrong.note or f"{culprit} is not finite" in wrong.note
    assert all_timed([other])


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
    assert row.figures["rest_mb"] - frugal.figures["rest_mb"] == pytest.approx(8, abs=0.02)


def test_memory_suite_counts_a_row_for_each_query(bench):
    _, [row] = bench(f"--suite memory {SMALL} --mask causal --seq-len-q 50 --mode bwd")
    assert (row.figures["lse_mb"], row.figures["dq_sum_mb"]) == (2 * 4 * 50 * 4 / 1e6, 2 * 4 * 50 * 32 * 4 / 1e6)


@pytest.mark.parametrize("step", [False, True], ids=["passes", "step"])
def test_tuning_suite(bench, step, monkeypatch):
    monkeypatch.setattr("tilewise._trials._Trials.seconds", lambda _, config, runs: 1e-3 / (1 + config.tile_keys))
    cases = SUITES["tuning"].cases[-1:] if step else SUITES["tuning"].cases[:1]
    monkeypatch.setitem(SUITES, "tuning", SUITES["tuning"]._replace(cases=cases))
    status, rows = bench(f"--suite tuning {SMALL}")
    assert (status, [row.note.startswith("tiles of") for row in rows]) == (0, [True] * (1 if step else 2))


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
        ("--seq-len 8 --seq-len-kv 7", "8 queries and 7 keys under the mask causal"),
        ("--seq-len-q 7 --mask sink_window", "expected --mask full or causal"),
        ("--seq-len 1 --seq-len-q 2 --seq-len-kv 3", "at most two of them"),
        ("--causal --mask full", "not allowed with"),
        ("--no-causal --window-size 8", "--window-size is set with the mask full"),
        ("--step tree --window-size 8", "--window-size is set in the step tree"),
        ("--term dynamic --window-size 8", "expected no --window-size"),
        ("--suite cpu --mode decode", "--mode decode is set with a suite that has no cache"),
        ("--suite memory --baseline sdpa", "measures tilewise alone"),
        ("--formats csv", "expected --output"),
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
