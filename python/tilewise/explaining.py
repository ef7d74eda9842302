"""Which back end would run a call, and why."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewise import backends
from tilewise._autograd import may_need_derivatives
from tilewise._gather import as_gathered
from tilewise._operators import as_call
from tilewise.functional import inputs_of


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. Printing it shows every field.

    Attributes:
        backend: the one that runs, or None if the call would raise UnsupportedError.
        forward: the tiles of its forward pass.
        backward: those of its backward pass, if a gradient is needed.
        gathers: whether the keys are gathered first. The tiles are then those of the gathered call.
        others: why each other back end does not run, best first.
    """

    backend: str | None
    forward: str | None
    backward: str | None
    gathers: bool
    others: dict[str, str]

    def __repr__(self) -> str:
        title = f"{self.backend or 'no back end'} runs this call{', behind the gather' if self.gathers else ''}"
        passes = {"forward": self.forward, "backward": self.backward}
        lines = [f"  {name}: {tiles}" for name, tiles in passes.items() if tiles is not None]
        return "\n".join([title, *lines, *(f"not {name}: {reason}" for name, reason in self.others.items())])


def explain(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Explanation:
    """Says which back end `attention` would run for these arguments, with what tiles, and why the others would not.

    It checks the arguments and prepares the mask as that call would, but runs no attention kernel, warns of nothing
    and draws no random number.
    """
    inputs = inputs_of(q, k, v, **arguments)
    call = as_call(inputs, may_need_derivatives(inputs))
    refusals = backends.refusals(inputs.backend, call)
    name = next((name for name, reason in refusals.items() if reason is None), None)
    others = {other: reason or f"{name} comes first" for other, reason in refusals.items() if other != name}
    if name is None:
        return Explanation(None, None, None, False, others)
    backend = backends.named(name)
    reaching = as_gathered(backend, call)
    backward = backend.describe(reaching, backward=True) if call.needs_backward else None
    return Explanation(name, backend.describe(reaching, backward=False), backward, reaching is not call, others)
