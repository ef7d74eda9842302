"""The two passes: their launches, and the little that PyTorch does around them."""

from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._config import Trial
from tilewise.backends._scores import sink_gradients, sum_heads
from tilewise.backends.triton.launches import Launch, TermSums, backward_launches, forward_launches


def forward(call: Call, outputs: Outputs, trial: Trial) -> None:
    if not trial.compiles_only:
        _clear(outputs.tile_counts)
    if call.q.numel():
        _start(forward_launches(call, outputs, trial), trial)


def backward(call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients, trial: Trial) -> None:
    if not call.q.numel():
        if not trial.compiles_only:
            _clear(*into)
        return
    outputs = saved.completed()
    launches, sums = backward_launches(call, outputs, d_out, d_lse, into, trial)
    if trial.compiles_only:
        _start(launches, trial)
        return
    # Kernels write nothing for the tiles that they skip, or for a cache's spare slots.
    _clear(*sums[1:], *(into[1:3] if call.layout.is_cached else ()))
    _start(launches, trial)
    _join_sums(sums, into)
    if into.d_sinks is not None and call.terms.sinks is not None:
        into.d_sinks.copy_(sink_gradients(call.terms.sinks, outputs.lse, sums.means))


def _clear(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()


def _start(launches: list[Launch], trial: Trial) -> None:
    for launch in launches:
        if trial.compiles_only:
            launch.compile()
        else:
            launch.run()


def _join_sums(sums: TermSums, into: Gradients) -> None:
    if into.d_bias is not None:
        for by_head in (sums.bias_by_query, sums.bias_by_key):
            if by_head is not None:
                into.d_bias.copy_(sum_heads(by_head, into.d_bias.shape[1]).sum_to_size(into.d_bias.shape))
        if sums.bias_by_element is not None:
            into.d_bias.copy_(sums.bias_by_element)
    if into.d_alpha is not None and sums.alpha is not None:
        into.d_alpha.copy_(sums.alpha[..., 0].mT)
    if into.d_delta is not None and sums.delta is not None:
        into.d_delta.copy_(sum_heads(sums.delta, into.d_delta.shape[2])[:, :, 0].mT)
