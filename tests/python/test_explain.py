"""tw.explain, and `python -m tilewise info`."""

import pytest
import torch
from support.targets import CPU, NATIVE, Size, on

import tilewise as tw
from tilewise.cli.main import main

pytestmark = [pytest.mark.any_family, pytest.mark.filterwarnings("error:tilewise")]

SIZE = Size(40, 50)


@pytest.fixture(autouse=True)
def no_preference(monkeypatch):
    monkeypatch.delenv("TILEWISE_BACKEND", raising=False)


@on(*NATIVE)
def test_it_gives_the_tiles_of_each_pass_that_would_run(target):
    q, k, v, *_ = target.inputs(SIZE)
    inference = tw.explain(q, k, v, mask=tw.causal())
    assert (inference.backend, inference.backward, inference.gathers) == (target.backend, None, False)
    assert "tiles of" in inference.forward
    training = tw.explain(q, k, v, sinks=q.new_zeros(4).requires_grad_())
    assert "tiles of" in training.backward
    with torch.no_grad():
        assert tw.explain(q.requires_grad_(), k, v).backward is None


def test_it_says_why_each_other_one_does_not_run():
    found = tw.explain(*CPU.having(torch.float64).inputs(SIZE)[:3])
    assert found.backend == "reference"
    assert [*found.others, "reference"] == list(tw.backends.absences())
    assert "tensors are on cpu" in found.others["cuda"]
    assert "float64" in found.others["cpu"]
    assert "by name" in found.others["flex"]
    assert tw.explain(*CPU.inputs(SIZE)[:3]).others["reference"] == "cpu comes first"


def test_its_text_has_every_field():
    q, k, v, *_ = CPU.inputs(SIZE)
    found = tw.explain(q.requires_grad_(), k, v)
    assert str(found) == repr(found)
    assert str(found).splitlines() == [
        "cpu runs this call",
        f"  forward: {found.forward}",
        f"  backward: {found.backward}",
        *(f"not {name}: {reason}" for name, reason in found.others.items()),
    ]


def test_a_named_back_end_is_the_only_candidate(monkeypatch):
    q, k, v, *_ = CPU.inputs(SIZE)
    assert tw.explain(q, k, v, backend="flex").backend == "flex"
    monkeypatch.setenv("TILEWISE_BACKEND", "flex")
    refused = tw.explain(q, k, v, dropout=0.5)
    assert (refused.backend, refused.forward) == (None, None)
    assert "dropout" in refused.others["flex"]
    assert refused.others["cpu"] == "TILEWISE_BACKEND asks for flex"


def test_it_shows_the_gather():
    q, k, v, *_ = CPU.inputs(Size(600, 600, batch=1), 8)
    found = tw.explain(q, k, v, mask=tw.top_k(torch.randn(1, 1, 600), 16))
    assert found.gathers
    assert "behind the gather" in str(found)


def test_it_runs_no_pass_and_changes_nothing(monkeypatch):
    for name in tw.backends.absences():
        monkeypatch.setattr(tw.backends.named(name), "forward", None)
    q, k, v, *_ = CPU.inputs(SIZE)
    state, counts = torch.get_rng_state(), tw.TileCounts()
    assert tw.explain(q, k, v, dropout=0.5, skip_threshold=0.1, tile_counts=counts, return_lse=True).backend == "cpu"
    assert torch.get_rng_state().equal(state)
    assert counts.softmax.tested == 0


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"softcap": -1.0}, ValueError),
        ({"q_offset": 1.5}, TypeError),
        ({"out_dtype": "float32"}, TypeError),
        ({"dropout": "0.1"}, TypeError),
        ({"return_lse": 1}, TypeError),
        ({"backend": "fastest"}, ValueError),
        ({"is_causal": True}, TypeError),
    ],
    ids=str,
)
def test_it_rejects_what_attention_rejects(bad, error):
    for function in (tw.attention, tw.explain):
        with pytest.raises(error, match=next(iter(bad))):
            function(*CPU.inputs(SIZE)[:3], **bad)


def test_info_gives_versions_devices_and_the_reasons_for_missing_back_ends(monkeypatch, capsys):
    monkeypatch.setattr(tw.backends.named("cuda"), "absence", lambda: "the card is too old")
    assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"PyTorch {torch.__version__}" in lines[0]
    assert f"{torch.get_num_threads()} threads" in lines[lines.index("devices:") + 1]
    assert {"  cuda: missing: the card is too old", "  cpu: available", "  reference: available"} <= set(lines)


@pytest.mark.gpu
def test_info_names_the_gpu(capsys):
    main(["info"])
    assert f"  cuda:0: {torch.cuda.get_device_name(0)} (compute capability" in capsys.readouterr().out
