"""`tw.tune`, TILEWISE_AUTOTUNE, `tw.precompile` and their command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.known_masks import Masks
from support.oracle import check
from support.processes import run_python
from support.targets import CPU, CUDA, NATIVE, Size, no_waiting, on

import tilewise as tw
from tilewise import _core, _trials
from tilewise.cli.main import main

pytestmark = pytest.mark.any_family

SIZE = Size(200, 300, batch=1)
SMALL_FLAGS = ["--seq-len", "160", "--n-heads", "2", "--d-head", "64"]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty one, beside the usual kernels."""
    kernels = Path(_core.cache_folder(), "kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuned"


@pytest.fixture
def timed(monkeypatch):
    """The configurations that were timed. Every one with tiles of its own is the faster, the smaller they are."""
    configs = []

    def seconds(self, config, runs):
        configs.append(config)
        return 1e-3 * (1 + config.tile_queries + 2 * config.tile_keys) / 1000 if config.tile_keys else 1e-3

    monkeypatch.setattr(_trials._Trials, "seconds", seconds)
    return configs


def entries(store):
    return [json.loads(path.read_text()) for path in sorted(store.glob("*/*.json"))]


def trained(inputs):
    return [x.requires_grad_() for x in inputs[:3]]


@on(*NATIVE)
def test_tuning_changes_nothing_of_the_callers(target, store):
    q, k, v = trained(target.inputs(SIZE, 64))
    bias = torch.randn(1, 4, 1, SIZE.keys, device=target.device, requires_grad=True)
    tensors, counts = (q, k, v, bias), tw.TileCounts()
    generator = torch.cuda if target.device == "cuda" else torch
    before, state = [(x.clone(), x._version) for x in tensors], generator.get_rng_state()

    found = tw.tune(q, k, v, mask=tw.causal(), bias=bias, dropout=0.1, tile_counts=counts)
    assert list(found) == ["forward", "backward"]
    for tuned in found.values():
        assert tuned.candidates > 0
        assert not tuned.rejections
        assert 0 < tuned.seconds <= tuned.built_in_seconds
    assert sorted(entry["key"]["pass"] for entry in entries(store)) == ["backward", "forward"]
    for x, (values, version) in zip(tensors, before, strict=True):
        assert torch.equal(x, values) and x._version == version and x.grad is None
    assert torch.equal(generator.get_rng_state(), state)


@on(*NATIVE)
def test_later_calls_run_the_winner_unless_deterministic(target, store, timed):
    inputs, known = target.inputs(SIZE), Masks(SIZE, target.device).window(150, 20)

    def attend(**arguments):
        return tw.attention(*inputs[:3], mask=known.mask, out_dtype=torch.float32, **arguments)

    built_in, fixed = attend(), attend(deterministic=True)
    assert "built in" in tw.explain(*inputs[:3], mask=known.mask, out_dtype=torch.float32).forward
    assert not timed
    tuned = tw.tune(*inputs[:3], mask=known.mask, out_dtype=torch.float32)["forward"]
    assert tuned.config.tile_keys < 128 and not tuned.is_built_in
    assert f"{tuned.config} (tuned)" in tw.explain(*inputs[:3], mask=known.mask, out_dtype=torch.float32).forward
    # Other tiles round differently, by the shortcut and by the general route alike.
    assert not torch.equal(attend(), built_in)
    assert torch.equal(attend(), attend(tile_counts=tw.TileCounts()))
    assert torch.equal(attend(deterministic=True), fixed)


@on(*NATIVE)
def test_plans_from_before_and_after_the_tuning(target, store, timed):
    inputs, masks = target.inputs(SIZE), Masks(SIZE, target.device)
    known = masks.documents(masks.ids()) & masks.causal()
    before = known.planned(inputs)
    tw.tune(*trained(inputs), mask=known.mask)
    after = known.planned(inputs)
    assert before.mask.ints != after.mask.ints
    for planned in (before, after):
        check(target, inputs, planned)


def test_a_wrong_candidate_is_rejected(store, timed, monkeypatch):
    backend = tw.backends.named("cpu")
    forward = backend.forward

    def faulty(call, outputs, trial=None):
        if trial is None or trial.config != (64, 128, 0, 0, 0, 0):  # that one writes nothing
            forward(call, outputs, trial)
        if trial is not None and trial.config == (64, 64, 0, 0, 0, 0) and not trial.compiles_only:
            outputs.out[0, 7, 1, 3] += 0.01

    monkeypatch.setattr(backend, "forward", faulty)
    tuned = tw.tune(*CPU.inputs(SIZE, 16)[:3])["forward"]
    assert tuned.config[:2] == (128, 64)
    assert [config[:2] for config, why in tuned.rejections.items() if "differ" in why] == [(64, 128), (64, 64)]


def test_a_gathered_call_is_tuned_as_it_runs(store, timed):
    size = Size(700, 700, batch=1)
    tensors, mask = CPU.inputs(size, 8)[:3], tw.top_k(torch.randn(1, 2, size.keys), 30)
    tw.tune(*tensors, mask=mask)
    explanation = tw.explain(*tensors, mask=mask)
    assert explanation.gathers and "(tuned)" in explanation.forward


@on(*NATIVE)
def test_autotuning_tunes_each_miss_once(target, store, timed, monkeypatch):
    inputs, known = target.inputs(SIZE), Masks(SIZE, target.device).window(150, 20)
    monkeypatch.setenv("TILEWISE_AUTOTUNE", "1")
    tw.attention(*inputs[:3], deterministic=True)
    tw.attention(inputs.q[:, :0], *inputs[1:3])
    assert not timed
    check(target, inputs, known)
    assert len(entries(store)) == 2
    timed.clear()
    check(target, inputs, known)
    assert not timed


@on(*NATIVE)
def test_a_growing_decode_loop_tunes_and_compiles_once(target, store, timed, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWISE_AUTOTUNE", "1")
    q, k, v, *_ = target.inputs(Size(1, 1000))
    tw.attention(q, k[:, :900], v[:, :900])
    assert [entry["key"]["pass"] for entry in entries(store)] == ["decode"]
    timed.clear()
    (tmp_path / "kernels").unlink()  # a kernel that is not loaded yet would be compiled, and stored
    for length in range(901, 1000):
        tw.attention(q, k[:, :length], v[:, :length])
    assert not timed
    assert not (tmp_path / "kernels").exists()


@on(CUDA)
def test_an_untuned_call_in_a_capture_does_not_wait(target, store, monkeypatch):
    q, k, v, *_ = target.inputs(SIZE)
    expected = tw.attention(q, k, v)
    monkeypatch.setenv("TILEWISE_AUTOTUNE", "1")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), no_waiting():
        out = tw.attention(q, k, v)
        with pytest.raises(RuntimeError, match="before the capture"):
            tw.tune(q, k, v)
    graph.replay()
    assert torch.equal(out, expected)
    assert not entries(store)


@on(*NATIVE)
def test_a_second_process_compiles_and_tunes_nothing(target, empty_cache):
    script = f"""
        import torch, tilewise as tw
        q = torch.randn(1, 200, 2, 64, device="{target.device}", dtype={target.dtype}, requires_grad=True)
        tw.attention(q, q, q, mask=tw.causal()).sum().backward()
    """

    def files():
        return {path: path.stat().st_mtime_ns for path in empty_cache.rglob("*.*")}

    run_python(script, TILEWISE_AUTOTUNE="1")
    first = files()
    assert len(entries(empty_cache / "tuned")) == 2
    run_python(script, TILEWISE_AUTOTUNE="1")
    assert files() == first


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"deterministic": True}, ValueError, "deterministic"),
        ({"backend": "reference"}, tw.UnsupportedError, "reference.*nothing to tune"),
        ({"backend": "cuda"}, tw.UnsupportedError, "tensors are on cpu"),
        ({"casual": True}, TypeError, "casual"),
    ],
    ids=str,
)
def test_what_cannot_be_tuned(store, arguments, error, message):
    with pytest.raises(error, match=message):
        tw.tune(*CPU.inputs(SIZE, 8)[:3], **arguments)
    assert not store.exists()


def test_an_unknown_setting(monkeypatch):
    monkeypatch.setenv("TILEWISE_AUTOTUNE", "yes")
    with pytest.raises(ValueError, match="TILEWISE_AUTOTUNE is 'yes'"):
        tw.attention(*CPU.inputs(SIZE, 8)[:3])


def test_the_command_line_tunes_lists_and_clears(empty_cache, timed, capsys):
    assert main(["tune", "--device", "cpu", "--mode", "fwd_bwd", "decode", "--packed", *SMALL_FLAGS]) == 0
    assert "backward: tiles of 64 x 64, the best of 4" in capsys.readouterr().out
    (damaged, *_), other = sorted(empty_cache.glob("tuned/*/*.json")), empty_cache / "notes.txt"
    damaged.write_bytes(b"\xff{")
    other.touch()

    assert main(["cache", "list"]) == 0
    listing = capsys.readouterr().out
    assert "tuned passes: 2" in listing
    assert "causal; packed cache; bfloat16" in listing
    assert f"{damaged.name}': it is not JSON" in listing

    assert main(["cache", "clear", "--only", "kernels"]) == 0
    assert damaged.exists()
    assert main(["cache", "clear"]) == 0
    assert [path for path in empty_cache.rglob("*") if path.is_file()] == [other]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["tune", "--device", "cpu", "--page-size", "16"], "--mode decode"),
        (["tune", "--device", "cpu", "--n-heads-kv", "3"], "heads"),
        (["tune", "--device", "cpu", "--kv-dtype", "e4m3"], "--mode is fwd_bwd"),
        (["tune", "--device", "gpu"], "--device is 'gpu'"),
        (["precompile", "--arch", "hopper"], "arch is 'hopper'"),
    ],
    ids=str,
)
def test_the_command_line_words_its_errors(empty_cache, flags, message, capsys):
    assert main([*flags, *SMALL_FLAGS]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def built_with_cuda():
    if "TILEWISE_CUDA" in (refusal := _core.cuda_refusal(0) or ""):
        pytest.skip(refusal)


@pytest.mark.parametrize(("flags", "message"), [(["sm_75"], "Ampere"), (["sm_90", "--dtype", "fp32"], "float32")])
def test_precompiling_refuses_what_has_no_kernel(built_with_cuda, empty_cache, flags, message, capsys):
    assert main(["precompile", "--arch", *flags, *SMALL_FLAGS]) == 1
    assert message in capsys.readouterr().err


def test_precompiling_blames_float64_on_the_inputs(built_with_cuda):
    with pytest.raises(tw.UnsupportedError, match="q has dtype float64"):
        tw.precompile("sm_90", *[torch.ones(1, 2, 1, 8, dtype=torch.float64)] * 3)


def test_precompiling_needs_no_gpu(built_with_cuda, empty_cache, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "tilewise", "precompile", "--arch", "sm_90", "--mode", "fwd", *SMALL_FLAGS]
    subprocess.run(command, check=True, capture_output=True)
    (kernel,) = (x for path in empty_cache.glob("kernels/*") if b"sm90/forward.cuh" in (x := path.read_bytes()))
    assert b"-arch=sm_90a" in kernel and b"\x7fELF" in kernel


@on(CUDA)
@pytest.mark.lengthy
def test_precompiled_kernels_are_all_that_a_gpu_runs(target, empty_cache):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    script = f"""
        import torch, tilewise as tw

        def attend(q, k, v, **arguments):
            if not q.is_cuda:
                tw.precompile("{arch}", q, k, v, **arguments)
            elif (out := tw.attention(q, k, v, **arguments)).requires_grad:
                out.sum().backward()

        torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
        q, k, v = (torch.randn(2, 300, 4, 60, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
        attend(q, k, v, mask=tw.causal() & tw.documents(torch.arange(300)[None] // 70))
        with torch.no_grad():
            attend(q[:, :1], k, v, kv_lengths=torch.tensor([5, 300]))
    """
    run_python(script, CUDA_VISIBLE_DEVICES="")
    compiled = set(empty_cache.glob("kernels/*"))
    run_python(script)
    assert set(empty_cache.glob("kernels/*")) == compiled
