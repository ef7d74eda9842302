"""Measures what `skip_threshold` costs a pretrained language model: the tiles skipped, and the perplexity of a text.

It needs `pip install transformers`, downloads 270 MB, and runs in float32 on the CPU. The default text is the part of
Python's language reference that ships with Python, for `help()`.
"""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import tilewise as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THRESHOLDS = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
TOLERANCE = 1e-4


def tilewise_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    skip_threshold: float | None,
    tile_counts: tw.TileCounts,
    **_: object,
) -> tuple[Tensor, None]:
    """transformers passes [batch, heads, tokens, head dim], and hands on the keywords given to the model."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out = tw.attention(q, k, v, mask=tw.causal(), scale=scaling, skip_threshold=skip_threshold, tile_counts=tile_counts)
    return out, None


AttentionInterface.register("tilewise_skipping", tilewise_attention)


@torch.inference_mode()
def perplexity(model: PreTrainedModel, tokens: Tensor, **keywords: object) -> float:
    states = model.base_model(tokens[None], use_cache=False, **keywords).last_hidden_state[0]
    # All logits at once would take gigabytes.
    pieces = zip(states[:-1].split(512), tokens[1:].split(512), strict=True)
    head = model.get_output_embeddings()
    loss = sum(cross_entropy(head(piece), targets, reduction="sum").item() for piece, targets in pieces)
    return math.exp(loss / (len(tokens) - 1))


def report(model: PreTrainedModel, tokens: Tensor, thresholds: list[float]) -> bool:
    """Prints the table. Returns whether, with no threshold, tilewise agrees with the model's own attention."""
    stock = perplexity(model, tokens)
    print(f"{len(tokens)} tokens; the model's own attention gives perplexity {stock:.4f}")
    model.set_attn_implementation("tilewise_skipping")
    print(f"{'threshold':>9}{'tiles skipped':>15}{'perplexity':>12}{'change':>9}")
    for threshold in (None, *thresholds):
        counts = tw.TileCounts()
        found = perplexity(model, tokens, skip_threshold=threshold, tile_counts=counts)
        change = found / stock - 1
        print(f"{threshold or 'none':>9}{counts.softmax.share:15.1%}{found:12.4f}{change:+9.2%}", flush=True)
        if threshold is None and not abs(change) < TOLERANCE:
            return False
    return True


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default=MODEL, help="a name or a folder; all its layers must be plainly causal")
    parser.add_argument("--tokens", type=int, default=4096, help="how many to read, from the start of the text")
    parser.add_argument("--thresholds", type=float, nargs="+", default=THRESHOLDS)
    flags = parser.parse_args()

    text = flags.text.read_text(encoding="utf-8") if flags.text else topics["specialnames"]
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    if not 2 <= flags.tokens <= (most := model.config.max_position_embeddings):
        return f"--tokens is {flags.tokens}; expected from 2 to the {most} that this model takes"
    tokens = AutoTokenizer.from_pretrained(flags.model).encode(text, truncation=True, max_length=flags.tokens)
    if len(tokens) < 2:
        return f"the text has {len(tokens)} tokens; expected at least 2"
    return (
        0 if report(model, torch.tensor(tokens), flags.thresholds) else "exact attention differs from the model's own"
    )


if __name__ == "__main__":
    sys.exit(main())
