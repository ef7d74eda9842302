"""`info`: the versions, the devices and the back ends."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from tilewise import backends


def report() -> str:
    versions = f"tilewise {version('tilewise')}, PyTorch {torch.__version__}, Triton {version('triton')}"
    states = {name: f"missing: {why}" if why else "available" for name, why in backends.absences().items()}
    return "\n".join(
        [
            f"{versions}, Python {platform.python_version()}",
            "devices:",
            *(f"  {name}: {text}" for name, text in {"cpu": cpu_description(), **_accelerators()}.items()),
            "back ends, in the order in which auto tries them:",
            *(f"  {name}: {state}" for name, state in states.items()),
        ]
    )


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def cpu_description() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    name = found[1] if found else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def _accelerators() -> dict[str, str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return {}
    kind = accelerator.type
    return {f"{kind}:{index}": _describe(kind, index) for index in range(torch.accelerator.device_count())}


def _describe(kind: str, index: int) -> str:
    module = torch.get_device_module(kind)
    if not hasattr(module, "get_device_properties"):
        return "unknown"
    gpu = module.get_device_properties(index)
    capability = f"compute capability {gpu.major}.{gpu.minor}, " if kind == "cuda" and torch.version.cuda else ""
    return f"{gpu.name} ({capability}{gpu.total_memory / 2**30:.0f} GiB)"
