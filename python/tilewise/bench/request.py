"""Turns flags into the jobs that they ask for."""

import argparse
import dataclasses
from typing import Any

import tilewise as tw
from tilewise.bench.case import Case
from tilewise.bench.job import Job
from tilewise.bench.providers import PROVIDERS, with_libraries
from tilewise.bench.serving import SERVING
from tilewise.bench.speed import SPEED
from tilewise.bench.suites import DEFAULT_CASES, SUITES, Suite


def requested(flags: argparse.Namespace) -> dict[str, tuple[Suite, Job]]:
    """By the name of each suite. Raises ValueError if the flags do not go together."""
    if flags.seq_len and flags.seq_len_q and flags.seq_len_kv:
        raise ValueError("--seq-len, --seq-len-q and --seq-len-kv are all set; expected at most two of them")
    if flags.suite:
        return {name: (SUITES[name], _job(SUITES[name], flags, flags.mode)) for name in flags.suite}

    case = DEFAULT_CASES[flags.device or ("cuda" if "cuda" in tw.available_backends() else "cpu")]
    passes = Suite(f"attention on {case.device}", SPEED, [case], with_libraries)
    step = dataclasses.replace(case, step="plain")
    steps = Suite(f"a step over a cache on {case.device}", SERVING, [step], with_libraries, modes=("fwd",))
    if flags.step:
        return {"custom_decode": (steps, _job(steps, flags, flags.mode))}
    modes = flags.mode or passes.modes
    wanted = {
        "custom": (passes, [mode for mode in modes if mode != "decode"]),
        "custom_decode": (steps, [mode for mode in modes if mode == "decode"]),
    }
    return {name: (suite, _job(suite, flags, its)) for name, (suite, its) in wanted.items() if its}


def _job(suite: Suite, flags: argparse.Namespace, modes: list[str] | None) -> Job:
    if suite.measurement is SERVING:
        if modes and not set(modes) <= {"fwd", "decode"}:
            raise ValueError(f"--mode is {' '.join(modes)} in a step; expected fwd or decode")
        modes = None
    elif flags.step or "decode" in (modes or ()):
        flag = "--step" if flags.step else "--mode decode"
        raise ValueError(f"{flag} is set with a suite that has no cache; expected a decode suite, or none")
    if flags.baseline and not suite.measurement.has_peers:
        raise ValueError("--baseline is set with a suite that measures tilewise alone; expected one with peers")

    cases = [variant for case in suite.cases for variant in _variants(case, flags)]
    only = list(PROVIDERS) if "all" in (flags.only or ()) else flags.only or suite.only
    turn_ms = flags.turn_ms or suite.turn_ms
    modes = list(dict.fromkeys(modes or suite.modes))
    job = Job(list(dict.fromkeys(cases)), modes, only, suite.partner, flags.baseline, turn_ms)
    for case in (case for group in job.groups() for case in group):
        if conflict := case.conflict():
            raise ValueError(conflict)
        if case.has_float8 and modes != ["fwd"]:
            raise ValueError("float8 has no backward pass; expected --mode fwd")
    return job


def _variants(case: Case, flags: argparse.Namespace) -> list[Case]:
    """The case under the flags, once for each mask, term and step that they name."""
    given: dict[str, Any] = {x.name: value for x in dataclasses.fields(Case) if (value := getattr(flags, x.name))}
    if flags.seq_len_kv:
        given |= {"seq_len": flags.seq_len_kv, "seq_len_q": flags.seq_len_q or flags.seq_len or case.queries}
    return [
        dataclasses.replace(case, **given | {"mask": mask, "term": term, "step": step})
        for mask in flags.mask or [case.mask]
        for term in flags.term or [case.term]
        for step in flags.step or [case.step]
    ]
