"""One problem to measure, and its inputs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.bench.families import DENSE_FAMILIES, PACKABLE_FAMILIES, Family, causal_band, family
from tilewise.bench.precision import FLOAT8_DTYPES, Precision, dtype_to_draw, store
from tilewise.bench.terms import THRESHOLD_NAMES, Term, term


@dataclass(frozen=True, kw_only=True)
class Case:
    """Each field has the name of the flag that sets it."""

    device: str
    dtype: str
    kv_dtype: str | None = None  # as dtype
    out_dtype: str | None = None  # tilewise's default
    mask: str
    window_size: int | None = None  # under the causal mask: the keys that a query sees, its own included
    batch: int
    seq_len: int
    seq_len_q: int | None = None  # as many as seq_len, or one in a step
    n_heads: int
    n_heads_kv: int | None = None  # as many as n_heads
    d_head: int
    d_value: int | None = None  # as large as d_head
    term: str | None = None
    exact: bool = False  # without the threshold of its term
    step: str | None = None  # of a server, over a cache
    # These change how tilewise is called, and not the result.
    packed: bool = False
    all_blocks: bool = False
    deterministic: bool = False
    page_size: int | None = None
    eager: bool = False  # the host's time is what counts
    cuda_kernels: str | None = None  # what TILEWISE_CUDA_KERNELS says

    @property
    def kv_heads(self) -> int:
        return self.n_heads_kv or self.n_heads

    @property
    def queries(self) -> int:
        return self.seq_len_q or (1 if self.step else self.seq_len)

    @property
    def value_dim(self) -> int:
        return self.d_value or self.d_head

    @property
    def is_grouped(self) -> bool:
        return self.kv_heads != self.n_heads

    @property
    def window(self) -> int | None:
        return 1024 if self.mask == "window_1024" else self.window_size

    @property
    def is_dense(self) -> bool:
        return self.mask in DENSE_FAMILIES and not self.window_size

    @property
    def is_offset(self) -> bool:
        """Whether aligning its causal mask to the bottom right differs from aligning it to the top left."""
        return self.mask == "causal" and self.queries != self.seq_len

    @property
    def is_plain_decoding(self) -> bool:
        """Whether one query sees all of a contiguous cache."""
        return self.step == "plain" and self.queries == 1 and not (self.page_size or self.window_size)

    @property
    def has_float8(self) -> bool:
        return (self.kv_dtype or self.dtype) in FLOAT8_DTYPES

    @property
    def has_one_dtype(self) -> bool:
        """And no float8, as the peers need it."""
        return not self.has_float8 and self.out_dtype in (None, self.dtype)

    @property
    def problem(self) -> "Case":
        """Without the settings that only tilewise has."""
        return replace(self, packed=False, all_blocks=False, page_size=None)

    @property
    def name(self) -> str:
        """All but the sizes and the type."""
        flags = "exact" * self.exact, "packed" * self.packed, "blocks" * self.all_blocks, "det" * self.deterministic
        serving = self.page_size and f"pages_{self.page_size}", "eager" * self.eager
        types = self.kv_dtype and f"kv_{self.kv_dtype}", self.out_dtype and f"out_{self.out_dtype}"
        window = self.window_size and f"window_{self.window_size}"
        parts = self.step or self.mask, window, self.term, *types, *serving, *flags, self.cuda_kernels
        return "+".join(part for part in parts if part)

    @property
    def cells(self) -> dict[str, str]:
        """What tells it from another case in a table."""
        return {
            "mask": self.name,
            "batch": str(self.batch),
            "length": str(self.seq_len) if self.queries == self.seq_len else f"{self.queries}x{self.seq_len}",
            "heads": f"{self.n_heads}/{self.kv_heads}" if self.is_grouped else str(self.n_heads),
            "dim": str(self.d_head) if self.value_dim == self.d_head else f"{self.d_head}/{self.value_dim}",
            "dtype": self.dtype,
        }

    @property
    def label(self) -> str:
        return "{mask}, batch {batch}, length {length}, heads {heads}, dim {dim}, {dtype}".format(**self.cells)

    @property
    def kind(self) -> str:
        """Speed-ups are averaged only within a kind, or those under a sparse mask would hide the others."""
        layout = ("paged" if self.page_size else "contiguous") if self.step else None
        return f"{self.dtype} {layout or ('dense' if self.is_dense else 'sparse')}"

    def family(self) -> Family:
        if self.mask == "causal":
            return causal_band(self.window_size, offset=self.seq_len - self.queries)
        return family(self.mask, self.seq_len, self.device, self.n_heads, self.kv_heads)

    def conflict(self) -> str | None:
        """Why these settings do not go together."""
        if self.n_heads % self.kv_heads:
            return f"--n-heads-kv is {self.kv_heads}; expected a divisor of --n-heads, which is {self.n_heads}"
        if self.window_size and self.mask != "causal":
            return f"--window-size is set with the mask {self.mask}; expected --causal"
        if self.step:
            return self._conflict_in_step()
        if self.page_size or self.eager:
            return "--page-size or --eager is set without a step; expected --step"
        sizes = f"there are {self.queries} queries and {self.seq_len} keys"
        if self.queries > self.seq_len and self.mask != "full":
            return f"{sizes} under the mask {self.mask}; expected --mask full, or no more queries than keys"
        if self.queries < self.seq_len and self.mask not in DENSE_FAMILIES:
            return f"{sizes} under the mask {self.mask}; expected --mask full or causal"
        if self.packed and self.mask not in PACKABLE_FAMILIES:
            return f"--packed is set with the mask {self.mask}; expected one of {', '.join(PACKABLE_FAMILIES)}"
        if self.packed and self.all_blocks:
            return "--packed and --all-blocks are both set; expected one of them"
        if self.packed and self.term:
            return "--packed and --term are both set; expected one of them"
        if self.term == "dynamic" and (self.mask != "causal" or self.all_blocks):
            return "--term dynamic makes its own mask; expected --mask causal, without --all-blocks"
        if self.term == "dynamic" and (self.window_size or self.is_offset):
            return "--term dynamic makes its own mask; expected no --window-size, and as many queries as keys"
        if self.exact and self.term not in THRESHOLD_NAMES:
            return f"--exact is set with the term {self.term}; expected one of {', '.join(THRESHOLD_NAMES)}"
        return None

    def _conflict_in_step(self) -> str | None:
        if self.mask != "causal" or self.term or self.exact or self.packed or self.all_blocks:
            return "a step brings its own mask and terms; expected no --mask, --term, --exact, --packed or --all-blocks"
        if self.queries > self.seq_len:
            return f"the step has {self.queries} queries and {self.seq_len} keys; expected no more queries than keys"
        if self.window_size and self.step != "plain":
            return f"--window-size is set in the step {self.step}; expected the plain one"
        if self.step == "mla" and self.value_dim > self.d_head:
            return f"--d-value is {self.value_dim} in the step mla; expected at most --d-head, which is {self.d_head}"
        if self.step == "uncached" and self.page_size:
            return "--page-size is set in the step uncached; expected a step with a cache"
        return None


class Inputs(NamedTuple):
    """Tensors are [batch, length, heads, head dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    family: Family
    term: Term
    precision: Precision = Precision()

    @staticmethod
    def random(case: Case) -> "Inputs":
        rng = torch.Generator(case.device).manual_seed(0)
        queries, keys = (case.queries, case.n_heads), (case.seq_len, case.kv_heads)
        q, k, v, d_out = (
            torch.randn((case.batch, *side, dim), generator=rng, device=case.device, dtype=dtype_to_draw(case.dtype))
            for side, dim in (
                (queries, case.d_head),
                (keys, case.d_head),
                (keys, case.value_dim),
                (queries, case.value_dim),
            )
        )
        added = term(case.term, q, k, rng, causal=case.mask == "causal", exact=case.exact) if case.term else Term()
        return Inputs(q, k, v, d_out, added.family or case.family(), added).stored_for(case)

    def stored_for(self, case: Case) -> "Inputs":
        q, k, v, precision = store(self.q, self.k, self.v, case.dtype, case.kv_dtype, case.out_dtype)
        return self._replace(q=q, k=k, v=v, precision=precision)
