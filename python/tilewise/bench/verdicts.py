"""What becomes of a contestant that raises."""

from itertools import takewhile

from tilewise.bench.case import Case
from tilewise.bench.providers import OWN_PROVIDERS
from tilewise.bench.reference import WrongResultError
from tilewise.bench.results import Row, Status


def not_timed(case: Case, mode: str, provider: str, error: Exception) -> Row:
    return Row(case, mode, provider, note=reason(error), status=_status(provider, error))


def _status(provider: str, error: Exception) -> Status:
    # The device's own back end has to serve every case. The others may refuse one, but not get it wrong.
    if provider == "tilewise" or (provider in OWN_PROVIDERS and not isinstance(error, NotImplementedError)):
        return "failed"
    if isinstance(error, WrongResultError):
        return "wrong"
    return "missing" if isinstance(error, ImportError) else "skipped"


def reason(error: Exception) -> str:
    """Its first line, and the indented list that this may introduce."""
    text, *rest = str(error).strip().split("\n")
    if text.endswith(":") and (items := list(takewhile(lambda line: line.startswith(" "), rest))):
        text += " " + " | ".join(map(str.strip, items))
    return text if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {text}"
