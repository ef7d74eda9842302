"""Attention with any mask, as fast as the fastest dense kernel."""

# PyTorch loads first, so that the core shares its OpenMP threads and its NVRTC.
import torch as _torch  # noqa: F401

from tilewise import distributed as distributed
from tilewise import nn as nn  # not in __all__, where `import *` would hide torch.nn
from tilewise._config import Config
from tilewise._core import UnsupportedError
from tilewise._mask import Mask
from tilewise._terms import Gate
from tilewise._trials import Tuned
from tilewise.backends import available_backends
from tilewise.caches import append_kv
from tilewise.explaining import Explanation, explain
from tilewise.functional import attention, attention_backward
from tilewise.masks import (
    blocks,
    causal,
    column_ranges,
    dense,
    documents,
    from_function,
    head_windows,
    partition_windows,
    prefix,
    top_k,
    tree,
    window,
)
from tilewise.merging import merge
from tilewise.plans import Plan, plan
from tilewise.quantizing import quantize
from tilewise.tile_counts import TileCounts
from tilewise.tuning import precompile, tune

__all__ = [
    "Config",
    "Explanation",
    "Gate",
    "Mask",
    "Plan",
    "TileCounts",
    "Tuned",
    "UnsupportedError",
    "append_kv",
    "attention",
    "attention_backward",
    "available_backends",
    "blocks",
    "causal",
    "column_ranges",
    "dense",
    "documents",
    "explain",
    "from_function",
    "head_windows",
    "merge",
    "partition_windows",
    "plan",
    "precompile",
    "prefix",
    "quantize",
    "top_k",
    "tree",
    "tune",
    "window",
]
