"""The contestants: one small function each, which binds an implementation to a case or raises with the reason."""

from collections.abc import Callable

from tilewise.bench.case import Case, Inputs
from tilewise.bench.passes import Passes
from tilewise.bench.providers import libraries, own, pytorch

Provider = Callable[[Case, Inputs], Passes]

# Those whose failure fails a run.
OWN_PROVIDERS: dict[str, Provider] = {
    "tilewise": own.tilewise,
    "triton": own.triton,
    "tw_flex": own.flex,
    "reference": own.reference,
}
LIBRARIES: dict[str, Provider] = {
    "fa2": libraries.fa2,
    "fa3": libraries.fa3,
    "fa4": libraries.fa4,
    "xformers": libraries.xformers,
    "mslk": libraries.mslk,
    "flashinfer": libraries.flashinfer,
}
PROVIDERS: dict[str, Provider] = {
    **OWN_PROVIDERS,
    "cudnn": pytorch.cudnn,
    "flash": pytorch.flash,
    "efficient": pytorch.efficient,
    "sdpa": pytorch.sdpa,
    "flex": pytorch.flex,
    "flex_tuned": pytorch.flex_tuned,
    "plain": pytorch.plain,
    **LIBRARIES,
}

_PEERS_OF_TERMS = {"trained_bias": "efficient"} | dict.fromkeys(("softcap", "alibi", "gate", "trained_gate"), "flex")


def default_providers(case: Case) -> tuple[str, ...]:
    """tilewise, and the best that PyTorch has for the case."""
    if not case.has_one_dtype:
        return ("tilewise",)
    if case.step:
        if not case.is_plain_decoding or case.eager:
            return ("tilewise",)
        return ("tilewise", "cudnn", "flash") if case.device == "cuda" else ("tilewise", "sdpa")
    if case.term:
        peer = _PEERS_OF_TERMS.get(case.term) if case.device == "cuda" else None
        return ("tilewise", peer) if peer else ("tilewise",)
    if case.device == "cpu":
        return ("tilewise", "sdpa")
    if case.is_dense:
        return ("tilewise", "flash" if case.is_offset else "cudnn", "flex")
    return ("tilewise", "flex")


def with_libraries(case: Case) -> tuple[str, ...]:
    return (*default_providers(case), *(LIBRARIES if case.device == "cuda" else ()))
