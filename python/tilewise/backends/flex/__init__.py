"""The `flex` back end: masks and score terms as FlexAttention's BlockMask and score_mod."""

import importlib.util

import torch
from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise.backends.flex import passes
from tilewise.backends.flex.blocks import BLOCK

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_HEAD = 256


class FlexBackend:
    """It takes packed or cached sequences one at a time, so no NaN passes between them. Thresholds drop nothing."""

    def absence(self) -> str | None:
        return None  # on the CPU it needs nothing

    def refusal(self, call: Call) -> str | None:
        return _device_refusal(call.q.device) or _precision_refusal(call) or _feature_refusal(call)

    def describe(self, call: Call, backward: bool) -> str:
        kernels = "a stand-in that stores every score" if call.q.is_cpu else "FlexAttention's kernels"
        blocks = "" if call.mask is None else f", over blocks of {BLOCK} x {BLOCK}"
        apart = ", one sequence at a time" if call.layout.cu_seqlens or call.layout.is_cached else ""
        return kernels + blocks + apart

    def forward(self, call: Call, outputs: Outputs) -> None:
        passes.forward(call, outputs)

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        passes.backward(call, saved, d_out, d_lse, into)


def _device_refusal(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda", "xpu"):
        return f"the tensors are on {device}"
    if device.type != "cpu" and importlib.util.find_spec("triton") is None:
        return "FlexAttention's kernels need Triton, which is not installed; install tilewise[flex]"
    return None


def _precision_refusal(call: Call) -> str | None:
    for name, x in (("q", call.q), ("k", call.k)):
        if x.dtype not in _DTYPES:
            return f"{name} has dtype {x.dtype}; FlexAttention takes float32, bfloat16 and float16"
    if (dtype := call.precision.dtype_of_out(call.q)) != call.q.dtype:
        return f"out_dtype is {dtype}; FlexAttention rounds its output to q's dtype"
    if (dim := max(call.q.shape[3], call.v.shape[3])) > _WIDEST_HEAD:
        return f"the head dim is {dim}; FlexAttention takes up to {_WIDEST_HEAD}"
    return None


def _feature_refusal(call: Call) -> str | None:
    features = {
        "page_table": call.layout.page_table is not None,
        "kv_indices": call.layout.kv_indices is not None,
        "dropout": call.terms.dropout > 0,
        "deterministic mode": call.deterministic,
    }
    if lacking := [name for name, is_used in features.items() if is_used]:
        return f"FlexAttention has no {lacking[0]}"
    return call.problem.backward_refusal() if call.needs_backward else None
