"""What a provider needs of a case. Each function raises the reason for which its row is skipped."""

from tilewise.bench.case import Case


def require_gpu(case: Case) -> None:
    if case.device != "cuda":
        raise NotImplementedError("it needs a GPU")


def require_one_dtype(case: Case) -> None:
    if not case.has_one_dtype:
        raise NotImplementedError("it does not have this combination of types")


def require_term(case: Case, *served: str) -> None:
    """None, or one of those."""
    if case.term not in (None, *served):
        raise NotImplementedError(f"it does not have the term {case.term}")


def require_band(case: Case) -> None:
    """No term, and a full mask, a causal one or a window."""
    require_term(case)
    if not (case.is_dense or case.window):
        raise NotImplementedError("it does not have this mask")
