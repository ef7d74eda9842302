"""The families of GPU kernels, and a pytest plugin that runs each GPU test on several of them.

PyTorch says what the GPU can run, so that a wrong refusal by the cuda back end fails tests and does not skip them.
"""

import os
import re

import pytest
import torch

VARIABLE = "TILEWISE_CUDA_KERNELS"
FAMILIES = ("sm90", "sm80", "sm86")  # best first
_CHOSEN = pytest.StashKey[list]()


def supported_families():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        return []
    gpu = torch.cuda.get_device_properties()
    runs = (gpu.major, gpu.minor) == (9, 0), gpu.shared_memory_per_block_optin >= 163 * 1024, True
    return [family for family, can in zip(FAMILIES, runs, strict=True) if can]


def family_rank(item):
    """Where the test's family stands among the chosen ones."""
    return item.config.stash[_CHOSEN].index(_family_of(item))


def name_without_family(item):
    """The test's name as it is when only one family is chosen."""
    return re.sub(rf"-{_family_of(item)}]$", "]", item.name) if len(item.config.stash[_CHOSEN]) > 1 else item.name


def _family_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("kernel_family", item.config.stash[_CHOSEN][0])


def pytest_addoption(parser):
    parser.addoption(
        "--cuda-kernels",
        default=os.environ.get(VARIABLE) or "auto",
        help=f"run each GPU test with each of these values of {VARIABLE}, as in --cuda-kernels=sm90,sm80; "
        "'all' is every family that the GPU supports",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU of compute capability 8.0 or more")
    config.addinivalue_line("markers", "any_family: tests code that all GPU kernels share, so one family is enough")
    option = config.getoption("cuda_kernels")
    chosen = (supported_families() or ["auto"]) if option == "all" else list(dict.fromkeys(option.split(",")))
    if not set(chosen) <= {"auto", *FAMILIES}:
        raise pytest.UsageError(f"--cuda-kernels is {option!r}; expected all, or some of auto,{','.join(FAMILIES)}")
    config.stash[_CHOSEN] = chosen


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    chosen = metafunc.config.stash[_CHOSEN]
    if len(chosen) > 1 and not metafunc.definition.get_closest_marker("any_family"):
        metafunc.parametrize("kernel_family", chosen, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Which of a test's cases need a GPU is not known until they have been made.
    kept, repeats = [], []
    for item in items:
        (kept if item.get_closest_marker("gpu") or family_rank(item) == 0 else repeats).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=repeats)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not supported_families():
        pytest.skip("needs a GPU of compute capability 8.0 or more")


@pytest.fixture(autouse=True)
def kernel_family(request, monkeypatch):
    """Processes that the test starts inherit it."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv(VARIABLE, _family_of(request.node))
