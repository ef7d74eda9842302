"""A bad score term raises an error that names it, says what was given, and what is expected."""

import math

import pytest
import torch
from support.arguments import floats
from torch.autograd import forward_ad

import tilewise as tw

# B = 2, Sq = 5, Sk = 7, H = 6, Hkv = 2
Q, K = floats(2, 5, 6, 8), floats(2, 7, 2, 8)
ALPHA, DELTA = floats(2, 5, 6), floats(2, 7, 2)
PACKED = {"cu_seqlens_q": torch.tensor([0, 1, 2, 5]), "cu_seqlens_k": torch.tensor([0, 3, 4, 7])}

BAD = [
    ({"bias": 1.0}, TypeError, "bias is of type float"),
    ({"bias": floats(5, 7)}, ValueError, r"bias has shape \[5, 7\]"),
    ({"bias": floats(2, 3, 5, 7)}, ValueError, r"bias has shape \[2, 3, 5, 7\]"),
    ({"bias": floats(3, 1, 1, 1)}, ValueError, r"bias has shape \[3, 1, 1, 1\]"),
    ({"bias": floats(1, 1, 7, 5)}, ValueError, r"bias has shape \[1, 1, 7, 5\]"),
    ({"bias": floats(1, 1, 9, 9), "q_offset": 4}, ValueError, r"bias has shape \[1, 1, 9, 9\]"),
    ({"bias": floats(1, 1, 1, 1, 1)}, ValueError, "bias has 5 dims"),
    ({"bias": floats(1, 1, 5, 7, dtype=torch.bfloat16)}, TypeError, "bias has dtype bfloat16"),
    ({"bias": floats(1, 1, 5, 7, dtype=torch.float64)}, TypeError, "bias has dtype float64"),
    ({"bias": floats(1, 1, 5, 7, dtype=torch.bool)}, TypeError, "bias is a torch.bool tensor(?=.*`mask`)"),
    ({"bias": floats(1, 1, 5, 7, device="meta")}, ValueError, "bias is on"),
    ({"mask": floats(1, 1, 5, 7)}, TypeError, "mask is a torch.float32 tensor(?=.*`bias`)"),
    ({"softcap": 0.0}, ValueError, "softcap is 0"),
    ({"softcap": -1}, ValueError, "softcap is -1"),
    ({"softcap": math.inf}, ValueError, "softcap is inf"),
    ({"softcap": math.nan}, ValueError, "softcap is nan"),
    ({"softcap": 1e-40}, ValueError, "softcap is 1e-40"),
    ({"softcap": 1e-30, "scale": 1e30}, ValueError, r"scale / softcap is 1e\+60"),
    ({"softcap": torch.tensor(30.0)}, TypeError, "softcap is a torch.float32 tensor"),
    ({"alibi_slopes": [0.5] * 6}, TypeError, "alibi_slopes is of type list"),
    ({"alibi_slopes": floats(2)}, ValueError, r"alibi_slopes has shape \[2\]"),
    ({"alibi_slopes": floats(3, 6)}, ValueError, r"alibi_slopes has shape \[3, 6\]"),
    ({"alibi_slopes": floats(6, dtype=torch.int32)}, TypeError, "alibi_slopes has dtype int32"),
    ({"alibi_slopes": floats(6, requires_grad=True)}, ValueError, "alibi_slopes requires a gradient"),
    ({"sinks": 0.0}, TypeError, "sinks is of type float"),
    ({"sinks": floats(1, 6)}, ValueError, r"sinks has shape \[1, 6\]"),
    ({"sinks": floats(6, device="meta")}, ValueError, "sinks is on"),
    ({"gate": (ALPHA, DELTA)}, TypeError, "gate is of type tuple"),
    ({"gate": tw.Gate(ALPHA, None)}, TypeError, "gate: delta is of type NoneType"),
    ({"gate": tw.Gate(ALPHA.mT, DELTA)}, ValueError, r"gate: alpha has shape \[2, 6, 5\]"),
    ({"gate": tw.Gate(ALPHA[0], DELTA)}, ValueError, r"gate: alpha has shape \[5, 6\]"),
    ({"gate": tw.Gate(ALPHA, floats(2, 7, 6))}, ValueError, r"gate: delta has shape \[2, 7, 6\]"),
    ({"gate": tw.Gate(ALPHA, DELTA.half())}, TypeError, "gate: delta has dtype float16"),
    ({"gate": tw.Gate(ALPHA, DELTA, "relu")}, ValueError, "gate: activation is 'relu'"),
    ({"gate": tw.Gate(ALPHA, DELTA, 0.1)}, TypeError, "gate: activation is of type float"),
    ({"gate": tw.Gate(ALPHA, DELTA, threshold=0)}, ValueError, "gate: threshold is 0"),
    ({"gate": tw.Gate(ALPHA, DELTA, threshold=1.5)}, ValueError, "gate: threshold is 1.5"),
    ({"gate": tw.Gate(ALPHA, DELTA, threshold=True)}, TypeError, "gate: threshold is of type bool"),
    ({"skip_threshold": 0}, ValueError, "skip_threshold is 0"),
    ({"skip_threshold": math.inf}, ValueError, "skip_threshold is inf"),
    ({"skip_threshold": math.nan}, ValueError, "skip_threshold is nan"),
    ({"skip_threshold": "1"}, TypeError, "skip_threshold is of type str"),
    ({"dropout": 1}, ValueError, "dropout is 1"),
    ({"dropout": -0.1}, ValueError, "dropout is -0.1"),
    ({"dropout": math.nan}, ValueError, "dropout is nan"),
    ({"dropout": None}, TypeError, "dropout is of type NoneType"),
    ({"dropout": False}, TypeError, "dropout is of type bool"),
    ({"dropout": 0.1, "dropout_seed": 1.0}, TypeError, "dropout_seed is of type float"),
    ({"dropout": 0.1, "dropout_seed": 2**64}, ValueError, "dropout_seed is 18446744073709551616"),
    ({"dropout": 0.1, "dropout_seed": torch.tensor([1, 2])}, ValueError, r"dropout_seed has shape \[2\]"),
    ({"dropout": 0.1, "dropout_seed": torch.tensor(1).int()}, TypeError, "dropout_seed has dtype int32"),
    ({"dropout": 0.1, "dropout_seed": torch.tensor(1).to("meta")}, ValueError, "dropout_seed is on"),
    ({"tile_counts": floats(4)}, TypeError, "tile_counts is a torch.float32 tensor"),
    ({**PACKED, "bias": floats(6, 5, 7)}, ValueError, r"bias has shape \[6, 5, 7\]"),
    ({**PACKED, "bias": floats(3, 6, 5, 7)}, ValueError, r"bias has shape \[3, 6, 5, 7\]"),
    ({**PACKED, "alibi_slopes": floats(1, 6)}, ValueError, r"alibi_slopes has shape \[1, 6\]"),
]


@pytest.mark.parametrize(("bad", "error", "message"), BAD, ids=[row[2].split("(")[0].replace("\\", "") for row in BAD])
def test_a_bad_term(bad, error, message):
    q, k = (Q[0], K[0]) if "cu_seqlens_q" in bad else (Q, K)
    for backend in ("reference", "cpu"):
        with pytest.raises(error, match=f"^{message}.*; expected"):
            tw.attention(q, k, k, **bad, backend=backend)


def test_slopes_may_be_parameters_where_nothing_is_differentiated():
    with torch.no_grad():
        assert tw.attention(Q, K, K + 1, alibi_slopes=floats(6, requires_grad=True)).allclose(Q + 1)


@pytest.mark.parametrize(
    ("name", "term"), [("bias", floats(1, 1, 5, 7)), ("sinks", floats(6)), ("alibi_slopes", floats(6))]
)
def test_a_tangent_of_a_term_is_an_error(name, term):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        tw.attention(Q, K, K, **{name: forward_ad.make_dual(term, term + 1)})


def test_attention_backward_needs_the_seed():
    out, lse = tw.attention(Q, K, K, dropout=0.1, return_lse=True)
    with pytest.raises(ValueError, match=r"^dropout_seed is None; expected"):
        tw.attention_backward(out, Q, K, K, out, lse, dropout=0.1)
