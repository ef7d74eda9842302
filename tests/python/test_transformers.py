"""Whole models with attn_implementation="tilewise", against the same weights under eager attention."""

import inspect

import pytest
import torch
from support.models import (
    LargestTensor,
    assert_like_eager,
    assert_trains_like_eager,
    logits_and_gradients,
    random_tokens,
    tiny,
    transformers,
)
from support.pretrained import require_pretrained
from support.targets import CPU, CUDA, NATIVE, no_waiting, on
from torch._dynamo.testing import CompileCounterWithBackend

import tilewise as tw

pytestmark = pytest.mark.any_family

LENGTH = 150
DOCUMENTS = [[1, 130, 19], [70, 3, 77]]
DECODERS = ["llama", "qwen3", "gemma2", "gpt_oss", "llama4_text"]


def each(*on_cpu, on_gpu=()):
    """Cases of `target` and more. On a GPU each kind of mask and term costs a compile, so it runs only some."""

    def case(target, values, marks=()):
        values = values if isinstance(values, tuple) else (values,)
        return pytest.param(target, *values, id="-".join(map(str, (target, *values))), marks=marks)

    return [*(case(CPU, values) for values in on_cpu), *(case(CUDA, values, pytest.mark.gpu) for values in on_gpu)]


def for_each(names, *on_cpu, on_gpu=()):
    return pytest.mark.parametrize(("target", *names.split()), each(*on_cpu, on_gpu=on_gpu), indirect=["target"])


def padding(target, length=LENGTH):
    """The first row is padded on the left, and the second on the right and in the middle."""
    keep = torch.ones(2, length, dtype=torch.long, device=target.device)
    keep[0, :7] = keep[1, -9:] = keep[1, 11] = 0
    return keep


def packing(target, documents=DOCUMENTS):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in documents])
    ends = torch.tensor([0, *(length for row in documents for length in row)]).cumsum(0).int().to(target.device)
    return positions.to(target.device), {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}


def one_at_a_time(tokens):
    pieces = tokens.flatten().split([length for row in DOCUMENTS for length in row])
    return lambda model: torch.cat([model(piece[None]).logits[0] for piece in pieces]).unflatten(0, tokens.shape)


@for_each("kind", *DECODERS, "bert", "modernbert", on_gpu=["llama"])
def test_whole_rows(target, kind):
    assert_trains_like_eager(kind, target, lambda model: model(random_tokens(target, 2, LENGTH)).logits)


@for_each("kind", *DECODERS, "bert", "modernbert", on_gpu=["qwen3", "gpt_oss", "bert"])
def test_padded_rows(target, kind):
    tokens, keep = random_tokens(target, 2, LENGTH), padding(target)
    assert_trains_like_eager(kind, target, lambda model: model(tokens, attention_mask=keep).logits[keep.bool()])


@for_each(
    "kind told_by",
    *[(kind, "positions") for kind in DECODERS[:4]],
    *[(kind, how) for kind in ("llama", "gemma2") for how in ("positions_beside_a_cache", "lengths", "both")],
    ("bert", "lengths"),
    on_gpu=[("llama", "positions"), ("llama", "lengths"), ("gemma2", "positions")],
)
def test_packed_documents_are_as_if_alone(target, kind, told_by):
    tokens, (positions, lengths) = random_tokens(target, 2, LENGTH), packing(target)
    keywords = {
        "positions": {"use_cache": False},
        "positions_beside_a_cache": {"use_cache": True},
        "lengths": {"attention_mask": torch.ones_like(tokens), **lengths},  # a mask hides the positions' meaning
        "both": {"use_cache": False, **lengths},
    }[told_by]
    assert_trains_like_eager(
        kind, target, lambda model: model(tokens, position_ids=positions, **keywords).logits, one_at_a_time(tokens)
    )


@on(CPU)
def test_packed_chunks(target):
    tokens, (positions, _) = random_tokens(target, 2, LENGTH), packing(target)
    assert_trains_like_eager(
        "llama4_text", target, lambda model: model(tokens, position_ids=positions, use_cache=False).logits
    )


@on(CPU)
def test_a_decoder_as_an_encoder(target):
    tokens, keep = random_tokens(target, 2, 30), padding(target, 30)
    assert_trains_like_eager(
        "llama", target, lambda model: model(tokens, attention_mask=keep).logits[keep.bool()], is_causal=False
    )


@on(CPU)
def test_cross_attention_and_a_trained_position_bias(target):
    source, keep, answer = random_tokens(target, 2, 40), padding(target, 40), random_tokens(target, 2, 13)
    assert_trains_like_eager("t5", target, lambda model: model(source, keep, decoder_input_ids=answer).logits)


@for_each("form", "bool", "additive", "additive_float64")
def test_a_users_own_mask(target, form):
    tokens = random_tokens(target, 2, 40)
    keep = (torch.rand(2, 1, 40, 40, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(40).bool()
    additive = torch.where(keep, 0 if form == "bool" else torch.linspace(-2, 2, 40), torch.finfo(torch.float32).min)
    given = {"bool": keep, "additive": additive, "additive_float64": additive.double()}[form]
    assert_trains_like_eager(
        "llama", target, lambda model: model(tokens, given).logits, lambda model: model(tokens, additive).logits
    )


def prompts(target, length=9):
    keep = torch.ones(3, length, dtype=torch.long, device=target.device)
    keep[0, : length - 2] = keep[2, :1] = 0
    return {"input_ids": random_tokens(target, 3, length) * keep, "attention_mask": keep}


def check_generation(kind, target, inputs, **options):
    """Each step's logits are eager attention's for the same tokens. In float32, so are the tokens themselves."""
    options = {"max_new_tokens": 7, "do_sample": False, **options}
    found = tiny(kind, target).eval().generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    keep = torch.ones_like(found.sequences)
    keep[:, :-7] = inputs.get("attention_mask", 1)

    @torch.no_grad()
    def all_at_once(model):
        positions = (keep.cumsum(1) - 1).clamp(min=0)
        return {"logits": model.eval()(found.sequences, keep, position_ids=positions).logits[:, -8:-1]}

    assert_like_eager(kind, target, {"logits": torch.stack(found.logits, 1)}, all_at_once)
    if target.dtype == torch.float32:
        expected = tiny(kind, target, "eager").eval().generate(**inputs, max_new_tokens=7, do_sample=False)
        assert found.sequences.equal(expected)


@for_each(
    "kind cache",
    *[(kind, cache) for kind in DECODERS for cache in ("dynamic", "static")],
    on_gpu=[("llama", "dynamic"), ("gemma2", "static"), ("gpt_oss", "dynamic")],
)
def test_generating_from_left_padded_prompts(target, kind, cache):
    chunked_mask = inspect.signature(transformers.masking_utils.create_chunked_causal_mask)
    if (kind, cache) == ("llama4_text", "static") and "block_sequence_ids" not in chunked_mask.parameters:
        pytest.skip("this version of Transformers has no static cache for chunked attention")
    check_generation(kind, target, prompts(target), cache_implementation=cache, disable_compile=True)


@for_each("cache length", *[(cache, length) for cache in ("dynamic", "static") for length in (1, 2, 9)])
def test_generating_into_and_past_a_window(target, cache, length):
    check_generation("gemma2", target, {"input_ids": random_tokens(target, 2, length)}, cache_implementation=cache)


@for_each("cache", "dynamic", "static")
def test_a_prompt_in_chunks(target, cache):
    check_generation("gemma2", target, prompts(target), cache_implementation=cache, prefill_chunk_size=3)


@for_each("cache", "dynamic", "static")
def test_generating_with_an_encoder_and_beams(target, cache):
    options = {"max_new_tokens": 5, "num_beams": 2, "cache_implementation": cache, "decoder_start_token_id": 0}
    ours, theirs = (
        tiny("t5", target, name)
        .eval()
        .generate(**prompts(target), **options, output_logits=True, return_dict_in_generate=True)
        for name in ("tilewise", "eager")
    )
    assert ours.sequences.equal(theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


@on(CPU)
def test_one_compiled_step_serves_a_static_cache(target):
    torch.compiler.reset()
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    check_generation("llama", target, prompts(target), cache_implementation="static", compile_config=config)
    assert len(graphs) == 1


@on(CUDA)
@pytest.mark.lengthy
def test_generate_replays_a_cuda_graph_over_a_static_cache(target):
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True)
    check_generation("llama", target, prompts(target), cache_implementation="static", compile_config=config)


@for_each("kind", "gemma2", on_gpu=["llama"])
@pytest.mark.lengthy
def test_a_compiled_model_builds_no_square_mask(target, kind):
    torch.compiler.reset()
    tokens, (positions, _) = random_tokens(target, 2, LENGTH), packing(target)
    counter = CompileCounterWithBackend("inductor" if target.device == "cuda" else "eager")
    model = torch.compile(tiny(kind, target), fullgraph=True, backend=counter)
    found = logits_and_gradients(model, lambda model: model(tokens, position_ids=positions, use_cache=False).logits)
    assert_like_eager(kind, target, found, lambda model: logits_and_gradients(model, one_at_a_time(tokens)))
    values = [node.meta.get("example_value") for node in counter.graphs[0].graph.nodes]
    lengths = [x.shape.count(LENGTH) for x in values if isinstance(x, torch.Tensor)]
    assert max(lengths) == 1


@for_each("reentrant", False, True)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing_with_dropout(target, reentrant):
    tokens, (positions, lengths) = random_tokens(target, 2, LENGTH), packing(target)

    def forward(model):
        torch.manual_seed(3)
        return model(tokens, position_ids=positions, use_cache=False, **lengths).logits

    model = tiny("llama", target, attention_dropout=0.3).train()
    expected = logits_and_gradients(model, forward)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(logits_and_gradients(model, forward), expected)
    assert not torch.allclose(forward(model.eval()), expected["logits"], atol=0.1)


@on(*NATIVE)
@pytest.mark.filterwarnings("error:tilewise")
def test_float32_weights_under_autocast(target):
    tokens = random_tokens(target, 2, LENGTH)

    def forward(model):
        with torch.autocast(target.device, torch.bfloat16, enabled=model.config._attn_implementation == "tilewise"):
            return model(tokens, use_cache=False).logits

    found = logits_and_gradients(tiny("llama", target.having(torch.float32)), forward)
    assert_like_eager("llama", target.having(torch.bfloat16), found, lambda model: logits_and_gradients(model, forward))


@for_each("kind rows", ("gemma2", "padded"), ("gemma2", "packed"), ("llama4_text", "padded"), ("bert", "padded"))
def test_no_tensor_has_a_row_for_each_query_and_key(target, kind, rows):
    length = 500
    tokens = random_tokens(target, 2, length)
    if rows == "padded":
        keywords = {"attention_mask": padding(target, length)}
    else:
        keywords = {"position_ids": packing(target, [[100, 400]] * 2)[0], "use_cache": False}

    def largest(implementation):
        model = tiny(kind, target, implementation, num_attention_heads=2)
        with LargestTensor() as tensors:
            model(tokens, **keywords).logits.sum().backward()
        return tensors.elements

    assert largest("tilewise") < length * length <= largest("eager")


@on(CPU)
def test_layers_share_a_plan_and_keep_one_float_a_row(target, monkeypatch):
    plans, plan, saved = [], tw.plan, []
    monkeypatch.setattr(tw, "plan", lambda *given, **layout: plans.append(plan(*given, **layout)) or plans[-1])
    tokens, (positions, lengths) = random_tokens(target, 2, LENGTH), packing(target)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        tiny("llama", target)(tokens, position_ids=positions, **lengths)
    tiny("llama", target)(tokens)  # whole rows need none
    assert len(plans) == 1
    assert [shape for shape in saved if shape[:3] == (2, 4, LENGTH)] == [(2, 4, LENGTH)] * 2


@on(CUDA)
@pytest.mark.parametrize("documents", [[2100], [2000, 100]])
def test_long_rows_beside_a_cache(target, documents):
    tokens, (positions, _) = random_tokens(target, 1, 2100), packing(target, [documents])
    assert_trains_like_eager(
        "llama",
        target,
        lambda model: model(tokens, position_ids=positions, use_cache=True).logits,
        lambda model: model(tokens, position_ids=positions, use_cache=False).logits,
    )


@on(CUDA)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_padded_step_does_not_wait(target):
    model, tokens, keep = tiny("qwen3", target), random_tokens(target, 2, LENGTH), padding(target)
    with no_waiting():
        model(tokens, attention_mask=keep, use_cache=False).logits.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@on(CPU)
def test_what_cannot_be_honoured_is_not_ignored(target):
    model, tokens = tiny("llama", target), random_tokens(target, 1, 5)
    with pytest.warns(UserWarning, match="returns no weights for output_attentions"):
        model(tokens, output_attentions=True)
    with pytest.raises(tw.UnsupportedError, match="does not support head_mask"):
        model(tokens, head_mask=torch.ones(2, 4))
    ends = torch.tensor([0, 2, 5])
    with pytest.raises(ValueError, match="only one of cu_seq_lens_q and cu_seq_lens_k"):
        model(tokens, cu_seq_lens_q=ends)
    with pytest.raises(tw.UnsupportedError, match="computes with its attention mask"):
        tiny("bloom", target)(tokens)


def test_gpt2():
    require_pretrained("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["One, two, three, four,", "The days of the week are Monday, Tuesday, Wednesday, Thursday,"]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", attn_implementation="tilewise")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**batch, **options)
    model.set_attn_implementation("eager")
    theirs = model.generate(**batch, **options)
    assert tokenizer.batch_decode(ours.sequences[:, -3:]) == [" five, six", " Friday, Saturday"]
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-5, atol=1e-3)
