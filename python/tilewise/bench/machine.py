"""The hardware and the software that a run is made on."""

import platform

import torch

from tilewise.cli.info import cpu_description, version

_OPTIONAL_PACKAGES = (
    *("triton", "transformers", "flash-attn", "flash-attn-3", "flash-attn-4"),
    *("xformers", "mslk", "mslk-cuda", "flashinfer-python"),
)


def hardware(*, gpu: bool) -> dict[str, str]:
    return ({"gpu": torch.cuda.get_device_name()} if gpu else {}) | {"cpu": cpu_description()}


def versions(*, gpu: bool) -> dict[str, str]:
    found = {"tilewise": version("tilewise"), "Python": platform.python_version(), "PyTorch": str(torch.__version__)}
    if gpu:
        found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    return found | {package: number for package in _OPTIONAL_PACKAGES if (number := version(package)) != "unknown"}
