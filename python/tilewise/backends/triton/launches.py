"""A pass as a list of launches, which can be run or only compiled."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from tilewise._call import Call, Gradients, Outputs
from tilewise._config import Config, Trial
from tilewise._core import UnsupportedError
from tilewise.backends._scores import changes_scores, pivot_factor
from tilewise.backends.triton.config import tiles_of, width_of
from tilewise.backends.triton.kernels.arguments import Lists, Rows, Table, Terms, Variant, Work, disguised
from tilewise.backends.triton.kernels.backward import differentiate_keys, differentiate_queries
from tilewise.backends.triton.kernels.forward import attend
from tilewise.backends.triton.lists import TileLists, stand_in, tile_lists, words_of
from tilewise.backends.triton.machine import IS_INTERPRETED, machine_of

# Triton's default would round the factors to 10 bits.
FLOAT32_PRODUCTS = "ieee"
_VECTOR_BYTES = 16
# With fewer, a bias for each element is too small to be worth a kernel that depends on its alignment.
_LEAST_QUERIES_FOR_VECTORS = 64
_interpreter_lock = threading.Lock()


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    config: Config
    device: torch.device

    def compile(self) -> Any:
        """Returns Triton's compiled kernel. Threads may call this at once."""
        with self._on_device():
            return self._start(self.config.stages, is_warmup=True)

    def run(self) -> None:
        with self._on_device():
            # Only the compiler knows what shared memory it takes. Stages change neither the lists nor the result.
            for stages in range(self.config.stages, 1, -1):
                with contextlib.suppress(triton.OutOfResources):
                    self._start(stages)
                    return
            self._start(1)

    def _start(self, stages: int, is_warmup: bool = False) -> Any:
        options = {"num_warps": self.config.warps, "num_stages": stages}
        return self.kernel.run(*self.arguments, grid=(self.programs,), warmup=is_warmup, **options)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        if IS_INTERPRETED:
            import numpy  # which only the interpreter needs

            # It keeps its state in globals, and NumPy warns of the infinities that stand for hidden scores.
            with _interpreter_lock, numpy.errstate(all="ignore"):
                yield
            return
        try:
            with torch.accelerator.device_index(self.device.index):
                yield
        except triton.TritonError as error:
            raise UnsupportedError(f"Triton cannot build its kernel for {self.device}: {error}") from error


class TermSums(NamedTuple):
    """What the backward kernels write for the gradients of terms, or None. All but `means` must start as zeros."""

    means: Tensor  # [B, H, Sq]
    bias_by_query: Tensor | None
    bias_by_key: Tensor | None
    bias_by_element: Tensor | None
    alpha: Tensor | None
    delta: Tensor | None


def forward_launches(call: Call, outputs: Outputs, trial: Trial) -> list[Launch]:
    common, config, sinks = _Common(call, trial.config), trial.config, call.terms.sinks
    (lists,) = _lists(call, trial, backward=False)
    tensors = (
        *common.inputs,
        common.rows(outputs.out),
        common.table(outputs.lse[..., None]),
        common.table(outputs.normalizers),
        common.table(None if sinks is None else sinks[None, :, None, None]),
    )
    return [common.launch(attend, tensors, lists, common.variant(config.tile_queries, config.tile_keys))]


def backward_launches(
    call: Call, saved: Outputs, d_out: Tensor, d_lse: Tensor | None, into: Gradients, trial: Trial
) -> tuple[list[Launch], TermSums]:
    common, config, (batch, queries, heads, _) = _Common(call, trial.config), trial.config, call.q.shape
    of_queries, of_keys = _lists(call, trial, backward=True)
    d_outs = common.rows(common.readable(d_out.to(call.q.dtype)))
    by_row = call.q.new_empty(batch, heads, queries, 4, dtype=torch.float32)
    row_terms = common.rows(by_row.transpose(1, 2), vector=4)
    sums = _term_sums(call, into, by_row[..., 2])

    variant = common.variant(config.tile_keys, config.tile_queries)
    elements = sums.bias_by_element
    sharers = (1, 1) if elements is None else (batch // len(elements), heads // elements.shape[1])
    d_bias_vector = common.vector_of_elements(elements)
    tensors = (
        *common.inputs,
        common.rows(common.readable(saved.out)),
        d_outs,
        common.table(saved.normalizers.contiguous()),
        common.table(None if d_lse is None else d_lse[..., None]),
        row_terms,
        common.rows(into.dq),
        common.table(sums.bias_by_query),
        common.table(sums.alpha),
        common.table(elements, d_bias_vector),
    )
    with_elements = variant._replace(d_bias_vector=d_bias_vector, shares_d_bias=sharers != (1, 1))
    # Those that add to the same elements may take turns.
    turns = sharers if call.deterministic else (1, 1)
    launches = [
        common.launch(
            differentiate_queries,
            tensors,
            of_queries,
            with_elements,
            range(first_batch, batch, turns[0]),
            range(first_head, heads, turns[1]),
        )
        for first_batch in range(turns[0])
        for first_head in range(turns[1])
    ]
    gradients = common.rows(into.dk), common.rows(into.dv), common.table(sums.bias_by_key), common.table(sums.delta)
    first_heads = range(0, heads, common.group)
    of_groups = (*common.inputs, d_outs, row_terms, *gradients)
    return [*launches, common.launch(differentiate_keys, of_groups, of_keys, variant, heads=first_heads)], sums


def _lists(call: Call, trial: Trial, backward: bool) -> list[TileLists]:
    tiles = tiles_of(trial.config, backward)
    return [stand_in(call.q) for _ in tiles] if trial.compiles_only else tile_lists(call, tiles)


def _term_sums(call: Call, into: Gradients, means: Tensor) -> TermSums:
    (batch, queries, heads, _), d_bias = call.q.shape, into.d_bias

    def sums(is_wanted: bool, *tokens: int) -> Tensor | None:
        return means.new_empty(batch, heads, *tokens) if is_wanted else None

    has_queries, has_keys = (False, False) if d_bias is None else (d_bias.shape[2] != 1, d_bias.shape[3] != 1)
    elements = None
    if d_bias is not None and has_queries and has_keys:
        is_final = d_bias.shape[:2] == (batch, heads) or d_bias.dtype == torch.float32
        elements = d_bias if is_final else means.new_empty(d_bias.shape)
    return TermSums(
        means,
        sums(d_bias is not None and not has_keys, queries, 1),
        sums(has_keys and not has_queries, 1, 0 if d_bias is None else d_bias.shape[3]),
        elements,
        sums(into.d_alpha is not None, queries, 1),
        sums(into.d_delta is not None, 1, call.k.shape[1]),
    )


class _Common:
    """The arguments that all kernels of a call share, and how tensors become arguments."""

    def __init__(self, call: Call, config: Config) -> None:
        self._call, self._config, self._machine = call, config, machine_of(call.q.device)
        self._batch, _, self._heads, self._dim = call.q.shape
        self._value_dim, self.group = call.v.shape[3], self._heads // call.k.shape[2]
        self._vector = math.gcd(self._dim, self._value_dim, _VECTOR_BYTES // call.q.itemsize)
        self._bias_vector = self.vector_of_elements(call.terms.bias)
        self.inputs = [self.rows(self.readable(x)) for x in (call.q, call.k, call.v)]
        self._terms = self._bound_terms()

    def readable(self, x: Tensor) -> Tensor:
        """A copy of it, unless its rows are aligned vectors."""
        has_rows = x.shape[3] == 1 or x.stride(3) == 1
        return x if has_rows and _is_aligned(x, self._vector) else x.clone(memory_format=torch.contiguous_format)

    def rows(self, x: Tensor, vector: int | None = None) -> Rows:
        return Rows(x, *disguised(*[stride // (vector or self._vector) for stride in _strides(x)[:3]]))

    def table(self, x: Tensor | None, vector: int = 1) -> Table | None:
        if x is None:
            return None
        return Table(x, *disguised(*[stride // vector for stride in _strides(x)], self._heads // x.shape[1]))

    def vector_of_elements(self, x: Tensor | None) -> int:
        if x is None or x.shape[2] < _LEAST_QUERIES_FOR_VECTORS or self._call.layout.cu_seqlens:
            return 1
        vector, strides = _VECTOR_BYTES // x.itemsize, _strides(x)
        return vector if strides[2] and strides[3] == 1 and _is_aligned(x, vector) else 1

    def variant(self, owned: int, visited: int) -> Variant:
        call, bias = self._call, self._call.terms.bias
        has_queries, has_keys = (False, False) if bias is None else map(bool, _strides(bias)[2:])
        return Variant(
            owned,
            visited,
            words_of(visited),
            self._dim,
            self._value_dim,
            width_of(self._dim),
            width_of(self._value_dim),
            self._vector,
            FLOAT32_PRODUCTS if call.q.dtype == torch.float32 else "ieee",
            changes_scores(call),
            call.problem.scale < 0 and not changes_scores(call),
            has_queries,
            has_queries and has_keys,
            self._bias_vector,
            call.terms.gate_activation == "logsigmoid",
        )

    def launch(
        self,
        kernel: Any,
        tensors: tuple[Any, ...],
        lists: TileLists,
        variant: Variant,
        batches: range | None = None,
        heads: range | None = None,
    ) -> Launch:
        """For all batch entries and heads, or for one entry or the heads in a range."""
        batches, heads = batches or range(self._batch), heads or range(self._heads)
        sets, entries, strips, _ = lists.strips.shape
        listed = Lists(*lists, *disguised(entries if sets > 1 else 0, self._heads // entries))
        cohort = self._cohort(kernel is differentiate_keys, len(batches) * len(heads))
        work = strips, batches.start, len(batches), heads.start, len(heads), heads.step, cohort, self.group
        arguments = *tensors, self._terms, listed, Work(*disguised(*work)), variant
        return Launch(kernel, strips * len(batches) * len(heads), arguments, self._config, self._call.q.device)

    def _cohort(self, streams_queries: bool, heads: int) -> int:
        q, k = self._call.q, self._call.k
        streamed = (q if streams_queries else k).shape[1] * (self._dim + self._value_dim) * q.itemsize
        fitting = self._machine.cache_bytes // 2 // max(streamed, 1)
        return min(max(fitting // self.group, 1) if streams_queries else max(fitting, 1) * self.group, heads)

    def _bound_terms(self) -> Terms:
        call, terms = self._call, self._call.terms
        scale, unit, slopes = call.problem.scale, float(pivot_factor(call)), terms.alibi_slopes
        queries, keys = call.q.shape[1], call.k.shape[1]
        q_offset, k_offset = call.layout.offsets or (keys, queries)
        return Terms(
            scale,
            unit,
            max(unit * math.log2(math.e), torch.finfo(torch.float32).tiny),
            terms.softcap,
            None if terms.softcap is None else scale / terms.softcap,
            self.table(terms.bias, self._bias_vector),
            self.table(None if slopes is None else torch.atleast_2d(slopes)[..., None, None]),
            disguised(q_offset - k_offset - (keys - queries))[0],
            self.table(None if terms.alpha is None else terms.alpha.mT[..., None]),
            self.table(None if terms.delta is None else terms.delta.mT[:, :, None]),
        )


def _strides(x: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def _is_aligned(x: Tensor, vector: int) -> bool:
    return x.data_ptr() % _VECTOR_BYTES == 0 and all(stride % vector == 0 for stride in _strides(x)[:3])
