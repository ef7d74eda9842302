"""Calls described by flags, on random tensors."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewise as tw
from tilewise.bench.families import FAMILY_NAMES, family
from tilewise.bench.precision import DTYPES, FLOAT8_DTYPES, dtype_to_draw
from tilewise.cli.flags import positive

_MASKS_OF_ANY_SHAPE = ("full", "causal")


class Problem(NamedTuple):
    """Each field has the name of the flag that sets it."""

    mode: str
    mask: str
    window_size: int | None
    dtype: str
    kv_dtype: str | None
    batch: int
    seq_len: int
    seq_len_q: int | None
    n_heads: int
    n_heads_kv: int | None
    d_head: int
    d_value: int | None
    page_size: int | None
    packed: bool
    softcap: float | None

    def __str__(self) -> str:
        extras = ("window_size", "kv_dtype", "d_value", "page_size", "softcap")
        given = [f"{name.replace('_', ' ')} {value}" for name in extras if (value := getattr(self, name))]
        sizes = f"{self.batch} x {self.queries} x {self.seq_len}, {self.n_heads} heads on {self.kv_heads}"
        return ", ".join([self.mask, self.dtype, sizes, f"D {self.d_head}", *given, *["packed"] * self.packed])

    @property
    def queries(self) -> int:
        return self.seq_len_q or (1 if self.mode == "decode" else self.seq_len)

    @property
    def kv_heads(self) -> int:
        return self.n_heads_kv or self.n_heads

    def call(self, device: torch.device) -> tuple[list[Tensor], dict[str, Any]]:
        """q, k and v, and the other arguments."""
        if self.page_size and self.mode != "decode":
            raise ValueError("--page-size is set without a cache; expected --mode decode")
        if self.mode == "fwd_bwd" and (dtype := self.kv_dtype or self.dtype) in FLOAT8_DTYPES:
            raise ValueError(f"--mode is fwd_bwd, but {dtype} has no backward pass; expected fwd or decode")
        rng = torch.Generator(device).manual_seed(0)
        integers: dict[str, Any] = {"dtype": torch.int32, "device": device}

        def random(dtype: str, rows: tuple[int, ...], heads: int, dim: int) -> Tensor:
            x = torch.randn(*rows, heads, dim, generator=rng, device=device, dtype=dtype_to_draw(dtype))
            return x.to(DTYPES[dtype]).requires_grad_(self.mode == "fwd_bwd")

        arguments: dict[str, Any] = {"mask": self._mask(device), "softcap": self.softcap}
        of_q: tuple[int, ...] = self.batch, self.queries
        of_k: tuple[int, ...] = self.batch, self.seq_len
        if self.packed:
            of_q = (self.batch * self.queries,)
            arguments["cu_seqlens_q"] = torch.arange(self.batch + 1, **integers) * self.queries
        if self.mode == "decode":
            arguments["kv_lengths"] = torch.full((self.batch,), self.seq_len, **integers)
        elif self.packed:
            of_k = (self.batch * self.seq_len,)
            arguments["cu_seqlens_k"] = torch.arange(self.batch + 1, **integers) * self.seq_len
        if self.page_size:
            of_k = self.batch * -(-self.seq_len // self.page_size), self.page_size
            arguments["page_table"] = torch.randperm(of_k[0], generator=rng, **integers).view(self.batch, -1)

        q = random(self.dtype, of_q, self.n_heads, self.d_head)
        k, v = (
            random(self.kv_dtype or self.dtype, of_k, self.kv_heads, dim)
            for dim in (self.d_head, self.d_value or self.d_head)
        )
        return [q, k, v], arguments

    def _mask(self, device: torch.device) -> tw.Mask | None:
        if self.window_size:
            if self.mask != "causal":
                raise ValueError(f"--window-size is set with --mask {self.mask}; expected --mask causal")
            return tw.window(self.window_size - 1)
        if self.mask not in _MASKS_OF_ANY_SHAPE and (self.packed or self.queries != self.seq_len):
            raise ValueError(f"--mask {self.mask} needs as many queries as keys, unpacked; expected full or causal")
        return family(self.mask, self.seq_len, device, self.n_heads, self.kv_heads).mask


def add_problem_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the calls", "Several values stand for all their combinations.")

    def add(flag: str, default: object, text: str = "", **details: Any) -> None:
        text = "; ".join(filter(None, [text, "" if default is None else f"default: {default}"]))
        group.add_argument(flag, nargs="+", default=[default], help=text, **details)

    count: dict[str, Any] = {"type": positive, "metavar": "N"}
    add("--mode", "fwd_bwd", "decode runs over a cache with lengths", choices=("fwd", "fwd_bwd", "decode"))
    add("--mask", "causal", "any of %(choices)s", choices=FAMILY_NAMES, metavar="NAME")
    add("--window-size", None, "how many keys a query sees under the causal mask, its own included", **count)
    add("--dtype", "bf16", choices=DTYPES)
    add("--kv-dtype", None, "of k and v beside 16-bit queries; default: --dtype", choices=FLOAT8_DTYPES)
    add("--batch", 1, **count)
    add("--seq-len", 4096, "keys, which for a cache is its capacity", **count)
    add("--seq-len-q", None, "queries; default: --seq-len, or 1 in decoding", **count)
    add("--n-heads", 32, **count)
    add("--n-heads-kv", None, "default: --n-heads", **count)
    add("--d-head", 128, **count)
    add("--d-value", None, "the head dim of v; default: --d-head", **count)
    add("--page-size", None, "of the cache; default: a contiguous one", **count)
    add("--softcap", None, type=float, metavar="X")
    group.add_argument("--packed", action="store_const", const=[True], default=[False], help="use cu_seqlens")


def problems_in(flags: argparse.Namespace) -> Iterator[Problem]:
    return itertools.starmap(Problem, itertools.product(*(getattr(flags, name) for name in Problem._fields)))
