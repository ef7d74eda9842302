"""The fixtures that run one suite on every back end. `-m gpu` selects the cases that need a GPU."""

import math
import os

import pytest

# A hung kernel then traps, and its test fails.
os.environ.setdefault("TILEWISE_WATCHDOG", "1")
# Threads that spin while they wait make every small operation crawl once workers share cores. Read as PyTorch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# So do those of NumPy's products, which Triton's interpreter calls.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Inductor has next to nothing to compile here, and would start a process for each core.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Process groups then talk over loopback, and not over whatever address the host's name has.
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
pytest.register_assert_rewrite("support")

import torch  # noqa: E402
from support import interpreter  # noqa: E402
from support.targets import CPU, CUDA, REFERENCE, cases, with_portable  # noqa: E402

# Read as Triton loads, so one process cannot both interpret and compile.
if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(pluginmanager):
    for plugin in ("support.benchmark", "support.families", "support.portable", "support.workers"):
        pluginmanager.import_plugin(plugin)


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitizer: small enough to run under compute-sanitizer")
    # Workers that each take every core only slow each other down. test_concurrency.py chooses its own threads.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Outputs and workspaces start as NaN, so that whatever is read before it is written, or never written, shows."""
    new_empty = torch.Tensor.new_empty

    def new_poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        if type(tensor) is not torch.Tensor:  # one of the compiler's stand-ins
            return tensor
        if tensor.dim() == 1:  # perhaps a workspace, which is read as other types than its own
            tensor.view(torch.uint8).fill_(0xFF)
            return tensor
        return tensor.fill_(math.nan if tensor.is_floating_point() else 0xFF)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_poisoned)


@pytest.fixture(autouse=True)
def small_gathers(monkeypatch):
    """A GPU then gathers for `top_k` wherever the CPU does, so that small cases test it."""
    monkeypatch.setattr("tilewise._gather._TOP_K_SCORES_ON_GPU", 0)


@pytest.fixture(params=cases(*with_portable(REFERENCE, CPU, CUDA)))
def target(request, poisoned_memory):
    """Each back end in its usual dtype. `support.targets.on` chooses others."""
    if request.param.backend == "triton":
        interpreter.prepare_for(request.param)
    return request.param
