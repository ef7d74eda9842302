"""Checks what a wheel holds, installs it into a new environment outside the checkout, and runs it there."""

import argparse
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

# A second libgomp would not share PyTorch's threads, and headers and static libraries are for C++ users.
ALLOWED = r"tilewise/(.+\.pyi?|py\.typed|_core\.[^/]+\.so)|tilewise-[^/]+\.dist-info/.+"
REQUIRED = ("tilewise/py.typed", "tilewise/_core.pyi", ".dist-info/licenses/LICENSE")

PROGRAM = """
import subprocess
import sys
import torch
import tilewise as tw
import tilewise.distributed
from tilewise.compat import flash_attn, flash_dmattn, flash_sparse_attn, flashmask, sdpa

without_cuda, *tests = sys.argv[1:]
assert tw.__file__.startswith(sys.prefix), f"{tw.__file__} is not the wheel's"
refusal = tw._core.cuda_refusal(0)
assert ("TILEWISE_CUDA=ON" in (refusal or "")) == (without_cuda == "True"), refusal

q = torch.randn(1, 2, 200, 64, requires_grad=True)
tokens = q.transpose(1, 2)
ours = tw.attention(tokens, tokens, tokens, mask=tw.causal(), backend="cpu").transpose(1, 2)
theirs = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), q)) for out in (ours, theirs)], atol=1e-4, rtol=1e-4)
print(f"{tw.__file__} agrees with PyTorch. cuda: {refusal or 'available'}")

if tests:
    import pytest

    sys.exit(pytest.main(["--quiet", "-m", "not gpu", "-p", "no:cacheprovider", *tests]))
subprocess.run([sys.executable, "-I", "-m", "tilewise", "info"], check=True)
"""


def check_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    if strays := [name for name in names if not re.fullmatch(ALLOWED, name)]:
        sys.exit(f"{wheel} should not hold {', '.join(strays)}")
    if missing := [ending for ending in REQUIRED if not any(name.endswith(ending) for name in names)]:
        sys.exit(f"{wheel} lacks {', '.join(missing)}")


def install(wheel: Path, environment: Path, extras: set[str]) -> Path:
    """Returns the new environment's Python. What the wheel requires is linked from this one, to spare gigabytes."""
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(environment)}))
    (own,) = metadata.distributions(path=[str(packages)])
    for required in requirements_of(own, extras):
        for name in {file.parts[0] for file in required.files or ()} - {"..", "__pycache__"}:
            if not (packages / name).exists():  # NVIDIA's wheels share one folder
                (packages / name).symlink_to(str(required.locate_file(name)))
    return python


def requirements_of(root: metadata.Distribution, extras: set[str]) -> list[metadata.Distribution]:
    """Direct and indirect ones, as they are installed here."""
    found, waiting, seen = {root.name: root}, {(root.name, extra) for extra in ("", *extras)}, set()
    while waiting:
        name, extra = waiting.pop()
        seen.add((name, extra))
        for wanted in map(Requirement, found[name].requires or ()):
            if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
                if wanted.name not in found:
                    found[wanted.name] = metadata.distribution(wanted.name)
                waiting |= {(wanted.name, extra) for extra in ("", *wanted.extras)} - seen
    return [distribution for distribution in found.values() if distribution is not root]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--without-cuda", action="store_true", help="it was built with TILEWISE_CUDA=OFF")
    parser.add_argument("--tests", nargs="+", default=[], type=Path, help="what pytest then runs there")
    flags = parser.parse_args()
    check_contents(flags.wheel)
    with tempfile.TemporaryDirectory() as folder:
        python = install(flags.wheel, Path(folder), {"test"} if flags.tests else set())
        arguments = [str(flags.without_cuda), *(str(path.resolve()) for path in flags.tests)]
        return subprocess.run([python, "-I", "-c", PROGRAM, *arguments], cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main())
