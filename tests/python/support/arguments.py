"""For tables of bad arguments."""

import pytest
import torch


def ints(*values):
    return torch.tensor(values)


def floats(*shape, **options):
    return torch.zeros(shape, **options)


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool)


def cases(*rows):
    """Each row is what to try, the error, and a part of its message."""
    return pytest.mark.parametrize(("bad", "error", "message"), rows, ids=[row[2].replace("\\", "") for row in rows])
