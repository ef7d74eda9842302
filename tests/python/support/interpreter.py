"""Triton's interpreter, which stands in for a GPU."""

import dataclasses
import functools

import pytest


def prepare_for(target):
    """Skips a test whose target this process cannot run."""
    from triton import knobs

    if knobs.runtime.interpret != (target.device == "cpu"):
        pytest.skip(f"needs TRITON_INTERPRET={int(target.device == 'cpu')}")
    if knobs.runtime.interpret:
        _spare_repeated_work()


@functools.cache
def _spare_repeated_work():
    """Two things take most of the interpreter's time, and change no result."""
    from triton.runtime import interpreter

    # It tests each operation on integers for overflow, and reads the answer only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the whole language anew for each call of a device function.
    first_call, seen = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function in seen:
            return function.rewrite()(*args, **kwargs)
        seen.add(function)
        return first_call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
