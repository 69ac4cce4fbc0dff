"""A test that takes `device` runs on the CPU, the emulated GPU, and a GPU if there is one."""

import importlib
import os
import zlib
from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings

import devices
import torch_sparse_ext as tse

os.environ["HF_HUB_OFFLINE"] = "1"  # Some of transformers' configs would ask the hub for more.

COMMON = {
    "database": None,
    "deadline": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("brief", max_examples=20, derandomize=True, **COMMON)
settings.register_profile("usual", max_examples=60, derandomize=True, **COMMON)
# Each run tries other cases. A failure prints how to repeat it.
settings.register_profile(
    "thorough", max_examples=3000, derandomize=False, print_blob=True, **COMMON
)
settings.load_profile("usual")


def pytest_addoption(parser):
    parser.addoption("--devices", default=",".join(devices.NAMES), help="comma-separated")
    parser.addoption(
        "--every-kernel", action="store_true", help="fail unless every CUDA kernel is launched"
    )
    parser.addoption("--one-in", type=int, default=1, help="of each test's cases on each device")


def pytest_collection_modifyitems(config, items):
    """Keeps a fixed, scattered choice, with at least one case of every test."""
    step, cases = config.getoption("one_in"), defaultdict(list)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        cases[item.nodeid.split("[")[0], parameters.get("device")].append(item.nodeid)
    kept = {
        name
        for names in cases.values()
        for name in sorted(names, key=lambda name: zlib.crc32(name.encode()))[::step]
    }
    items[:] = [item for item in items if item.nodeid in kept]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize(
            "device", metafunc.config.getoption("devices").split(","), indirect=True
        )


@pytest.fixture
def device(request):
    """Its name. Tensors that a test makes without naming a device go there."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "emulated" and devices.NO_EMULATION:
        pytest.skip(devices.NO_EMULATION)
    with devices.using(request.param):
        yield request.param


@pytest.fixture
def host_device(device):
    """For tests of bad data: on a GPU a device-side assert would end the process's use of it."""
    if device == "cuda":
        pytest.skip("a device-side assert cannot be recovered from")
    return device


@pytest.fixture
def emulation(request):
    if "emulated" not in request.config.getoption("devices"):
        pytest.skip("the emulated device is not selected")
    if devices.NO_EMULATION:
        pytest.skip(devices.NO_EMULATION)
    with devices.using("emulated"):
        yield devices.emulation()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


LAUNCHES = Counter()  # Of each CUDA kernel under emulation, in all processes.


def unreached():
    return [name for name, count in LAUNCHES.items() if count == 0]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    LAUNCHES.update(getattr(node, "workeroutput", {}).get("launches", {}))


def pytest_sessionfinish(session):
    if devices.emulation.cache_info().currsize:
        LAUNCHES.update(devices.launches_by_kernel())
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["launches"] = dict(LAUNCHES)
    elif (
        session.config.getoption("every_kernel")
        and not devices.NO_EMULATION
        and (unreached() or not LAUNCHES)
    ):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if devices.NO_EMULATION:
        terminalreporter.line(f"the CUDA kernels were not emulated: {devices.NO_EMULATION}")
    elif LAUNCHES:
        reached = len(LAUNCHES) - len(unreached())
        terminalreporter.line(f"the emulation reached {reached} of {len(LAUNCHES)} CUDA kernels")
    if config.getoption("every_kernel"):
        for name in devices.demangled(unreached()):
            terminalreporter.line(f"not reached: {name}", red=True)
    info = tse.build_info()
    terminalreporter.line(
        f"torch {info['torch']}, nvcc {info['cuda']}, instruction set: {info['instruction_set']}"
    )


@pytest.fixture(scope="module")
def transformers():
    module = pytest.importorskip("transformers")
    importlib.import_module("torch_sparse_ext.huggingface")
    return module
