"""Every provider of the benchmark gets the same problem, or is skipped with the reason."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support import fake_libraries
from support.benchmark import SMALL, all_timed, fake_times

import tilewise as tw
from tilewise.bench import speed
from tilewise.bench.passes import Passes
from tilewise.bench.providers import LIBRARIES, OWN_PROVIDERS, PROVIDERS, libraries, own, pytorch

ON_THE_CPU = ("tilewise", "reference", "sdpa", "plain")
BANDS = ["--causal", "--no-causal --seq-len-kv 90", "--seq-len 70 --seq-len-kv 90", "--seq-len-q 70 --window-size 9"]


@pytest.fixture
def no_gpu_needed(monkeypatch):
    for module in (libraries, own, pytorch):
        monkeypatch.setattr(module, "require_gpu", lambda case: None)


@pytest.fixture
def installed(monkeypatch, no_gpu_needed):
    for name, module in fake_libraries.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    monkeypatch.setattr(libraries, "_flashinfer_workspace", lambda device: torch.zeros(1, dtype=torch.uint8))


def skipped(rows):
    return {(row.provider, row.mode): row.note for row in rows if row.status != "ok"}


def test_every_back_end_is_a_provider(bench, no_gpu_needed, monkeypatch):
    attention, asked = tw.attention, set()
    monkeypatch.setattr(tw, "attention", lambda *x, backend, **rest: asked.add(backend) or attention(*x, **rest))
    bench(f"{SMALL} --mode fwd --only {' '.join(OWN_PROVIDERS)}")
    assert asked | {"cuda"} == set(tw.backends.absences())


@pytest.mark.parametrize("flags", [*BANDS, "--mask causal_document"])
def test_all_that_run_on_a_cpu_agree_and_the_rest_say_why_not(bench, flags):
    status, rows = bench(f"{SMALL} --only all {flags}")
    assert (status, len(rows)) == (0, 2 * len(PROVIDERS))
    assert skipped(rows) == {
        (x, mode): "it needs a GPU" for x in PROVIDERS.keys() - ON_THE_CPU for mode in ("fwd", "bwd")
    }


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("flags", [*BANDS, "--mask window_1024 --d-value 8"])
def test_each_library_is_called_in_its_own_terms(bench, installed, flags, kv_heads):
    _, rows = bench(f"{SMALL} --n-heads-kv {kv_heads} --only {' '.join(LIBRARIES)} {flags}")
    forward_only = ["flashinfer"] + ["xformers"] * (kv_heads == 2)
    assert skipped(rows) == {(name, "bwd"): "it has no backward pass for this case" for name in forward_only}


@pytest.mark.parametrize(
    ("flags", "refusers"),
    [
        ("", []),
        ("--window-size 9", ["sdpa"]),
        ("--page-size 16", ["sdpa", "xformers", "mslk", "plain", "reference"]),
        ("--seq-len 3 --seq-len-kv 90", ["sdpa", "flashinfer"]),
    ],
)
def test_each_library_decodes(bench, installed, flags, refusers):
    status, rows = bench(f"{SMALL} --mode decode --only {' '.join([*ON_THE_CPU, *LIBRARIES])} {flags}")
    assert (status, {name for name, _ in skipped(rows)}) == (0, set(refusers))
    assert all(row.status == "ok" or row.note.startswith("it is timed only") for row in rows)


def test_flash_attn_3_gets_the_factors_of_float8(bench, installed):
    _, rows = bench(f"{SMALL} --dtype e4m3 --mode fwd --only fa2 fa3")
    assert skipped(rows) == {("fa2", "fwd"): "it does not have this combination of types"}


def test_a_missing_library_is_named_once(bench, installed, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    status, rows = bench(f"{SMALL} --only fa2 flashinfer")
    assert (status, [row.status for row in rows]) == (0, ["missing"] * 4)
    assert "flash_attn_func" in rows[0].note
    assert capsys.readouterr().out.count("skipped: ImportError") == 2


def test_mslk_is_not_launched_on_another_gpu(bench, installed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    _, [row] = bench(f"{SMALL} --mode fwd --only mslk")
    assert row.note == "it needs a GPU of compute capability 10"


def test_a_causal_mask_aligned_to_the_top_left_is_not_timed(bench, monkeypatch):
    monkeypatch.setattr(pytorch, "_causal_mask", lambda case: None)
    status, (ours, theirs) = bench(f"{SMALL} --seq-len-q 70 --mode fwd")
    assert (status, ours.status, theirs.status) == (0, "ok", "wrong")


def test_flash_gets_the_layout_that_it_need_not_copy(bench, no_gpu_needed, monkeypatch):
    attention, tokens_first = pytorch.scaled_dot_product_attention, set()

    def watched(*tensors, **options):
        tokens_first.update(x.transpose(1, 2).is_contiguous() for x in tensors[:3])
        return attention(*tensors, **options)

    monkeypatch.setattr(pytorch, "scaled_dot_product_attention", watched)
    _, rows = bench(f"{SMALL} --only flash")
    assert len(rows) == 2 and all_timed(rows)
    assert tokens_first == {True}


def test_pytorch_is_asked_to_be_deterministic_in_both_passes(bench, monkeypatch):
    attention, seen = pytorch.scaled_dot_product_attention, []

    def note(*_):
        seen.append(torch.are_deterministic_algorithms_enabled())

    def watched(*tensors, **options):
        note()
        out = attention(*tensors, **options)
        out.register_hook(note)
        return out

    monkeypatch.setattr(pytorch, "scaled_dot_product_attention", watched)
    bench(f"{SMALL} --mode bwd --only sdpa --deterministic")
    assert len(seen) > 1 and all(seen)
    assert not torch.are_deterministic_algorithms_enabled()


def test_plain_attention_does_not_exhaust_the_host(bench, monkeypatch):
    monkeypatch.setitem(pytorch._MOST_PLAIN_SCORES, "cpu", 319_999)
    _, [row] = bench(f"{SMALL} --mode fwd --only plain")
    assert row.note == "it would store 320,000 scores"


@pytest.mark.parametrize(
    ("name", "error", "expected"),
    [
        ("tilewise", tw.UnsupportedError, (1, "failed")),
        ("triton", tw.UnsupportedError, (0, "skipped")),
        ("triton", RuntimeError, (1, "failed")),
        ("cudnn", RuntimeError, (0, "skipped")),
    ],
)
def test_which_errors_fail_a_run(bench, monkeypatch, name, error, expected):
    def attend(q, k, v):
        raise error("the cause\nand details")

    monkeypatch.setitem(PROVIDERS, name, lambda case, inputs: Passes(attend, inputs, heads_first=False))
    status, [row] = bench(f"{SMALL} --mode fwd --only {name}")
    assert (status, row.status) == expected
    assert row.note.endswith("the cause")


@pytest.mark.parametrize(("flags", "speedups"), [("", [2, 1]), ("--baseline plain", [8, 4, 1])])
def test_speed_ups_are_over_the_baseline(bench, monkeypatch, flags, speedups):
    fake_times(monkeypatch, speed, *[1, 2, 8][: len(speedups)])
    _, rows = bench(f"{SMALL} --mode fwd {flags}")
    assert [row.figures["speedup"] for row in rows] == speedups


@pytest.mark.gpu
@pytest.mark.any_family
@pytest.mark.parametrize("flags", ["--mode fwd bwd decode", "--seq-len-q 100"])
def test_pytorch_s_fused_kernels_agree_on_a_gpu(bench, flags):
    status, rows = bench(f"--device cuda --seq-len 512 --n-heads 4 --only tilewise flash efficient sdpa plain {flags}")
    assert (status, skipped(rows)) == (0, {})
