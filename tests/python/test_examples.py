"""The examples run, and their checks fail when attention is wrong."""

import runpy
from pathlib import Path

import pytest
import torch
from support.pretrained import require_pretrained

import tilewise as tw

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(example):
    """The script's exit status, or its message."""
    try:
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    return 0


@pytest.fixture(scope="module")
def distilgpt2():
    require_pretrained("distilbert/distilgpt2")


@pytest.fixture
def leaky_documents(monkeypatch):
    monkeypatch.setattr(tw, "documents", lambda *ids: tw.causal())


def test_packed_documents(capsys):
    assert run("packed_documents.py") == 0
    assert "times as fast" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.any_family
def test_packed_documents_uses_the_gpu(capsys):
    assert run("packed_documents.py") == 0
    assert "on cuda" in capsys.readouterr().out


def test_packed_documents_notices_a_leak(leaky_documents):
    assert "out is wrong" in run("packed_documents.py")


def test_gpt2(distilgpt2, capsys):
    assert run("gpt2_packed.py") == 0
    output = capsys.readouterr().out
    assert "losses agree" in output
    assert "gradients agree" in output


@pytest.fixture
def gpt2_on_two_texts(distilgpt2):
    """The example's `main`, with just enough texts to go wrong."""
    example = runpy.run_path(str(EXAMPLES / "gpt2_packed.py"))
    texts = example["TEXTS"]
    for name in sorted(texts, key=lambda name: len(texts[name]))[2:]:
        del texts[name]
    return example["main"]


def test_gpt2_notices_a_leak(gpt2_on_two_texts, leaky_documents, capsys):
    assert gpt2_on_two_texts() == 1
    assert "losses DIFFER" in capsys.readouterr().out


def test_gpt2_notices_a_wrong_gradient(gpt2_on_two_texts, monkeypatch, capsys):
    attention = tw.attention
    monkeypatch.setattr(tw, "attention", lambda q, k, v, **options: attention(q, k.detach(), v, **options))
    assert gpt2_on_two_texts() == 1
    output = capsys.readouterr().out
    assert "losses agree" in output
    assert "gradients DIFFER" in output


def test_skip_threshold_on_a_tiny_random_model(capsys):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.2, **sizes)
    report = runpy.run_path(str(EXAMPLES / "skip_threshold.py"))["report"]
    assert report(transformers.LlamaForCausalLM(config), torch.randint(50, (400,)), [1e-9, 1e3])
    exact, tiny, huge = (line.split()[1:3] for line in capsys.readouterr().out.splitlines()[-3:])
    assert exact == tiny
    assert exact[0] == "0.0%"
    assert huge[0] != exact[0]
    assert huge[1] != exact[1]


def test_associative_recall_trains(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["associative_recall.py", "--steps=2", "--test-batches=1"])
    assert run("associative_recall.py") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == ["dynamic", "window", "causal"]


@pytest.mark.parametrize("device", ["", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["best", "cuda"])
@pytest.mark.any_family
def test_continuous_batching(capsys, device):
    assert run("continuous_batching.py") == 0
    where, mixed, pages, verdict = (line.split() for line in capsys.readouterr().out.splitlines())
    assert where[-1].startswith(device)
    assert int(mixed[0]) > 0
    assert int(pages[-2]) > int(pages[0])
    assert "agree" in verdict


def test_continuous_batching_notices_a_wrong_page(monkeypatch, capsys):
    attention = tw.attention

    def with_first_page_twice(q, k, v, page_table=None, **options):
        if page_table is not None:
            page_table = torch.cat([page_table[:, :1], page_table[:, :1], page_table[:, 2:]], dim=1)
        return attention(q, k, v, page_table=page_table, **options)

    monkeypatch.setattr(tw, "attention", with_first_page_twice)
    assert run("continuous_batching.py") == 1
    assert "DIFFER" in capsys.readouterr().out
