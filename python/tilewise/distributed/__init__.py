"""Attention over a sequence whose tokens are spread over the ranks of a `torch.distributed` process group."""

from tilewise.distributed._attention import attention
from tilewise.distributed._partition import Partition

__all__ = ["Partition", "attention"]
