"""What becomes of a contestant that raises."""

from tilewise.bench.case import Case
from tilewise.bench.providers import OWN_PROVIDERS
from tilewise.bench.reference import WrongResultError
from tilewise.bench.results import Row


def not_timed(case: Case, mode: str, provider: str, error: Exception) -> Row:
    if provider in OWN_PROVIDERS:
        return Row(case, mode, provider, note=reason(error), status="failed")
    if isinstance(error, WrongResultError):
        return Row(case, mode, provider, note=str(error), status="wrong")
    return Row(
        case, mode, provider, note=reason(error), status="missing" if isinstance(error, ImportError) else "skipped"
    )


def reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {first_line}"
