"""The GPU tests are collected as scripts/gpu-check asks for them, which no other run without a GPU would show."""

import subprocess
import sys
from pathlib import Path

from support.families import FAMILIES


def test_every_family_is_collected_and_the_portable_back_ends_only_once():
    options = ["--collect-only", "-q", "-m", "gpu", f"--cuda-kernels={','.join(FAMILIES)}", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    names = result.stdout.splitlines()

    def families_of(target):
        return {family for family in FAMILIES for name in names if target in name and name.endswith(f"-{family}]")}

    assert families_of("[cuda-") == set(FAMILIES)
    assert families_of("flex_on_cuda") == families_of("triton_on_cuda") == {FAMILIES[0]}
