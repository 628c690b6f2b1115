import gc
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

# `pytest -m gpu` also runs straight from a checkout, on a machine with no compiler and no HTTP packages.
if importlib.util.find_spec("spillgate") is None:
    links = tempfile.TemporaryDirectory()
    Path(links.name, "spillgate").symlink_to(Path(__file__).parent.parent)
    sys.path.append(links.name)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), links.name]))
collect_ignore = [] if importlib.util.find_spec("fastapi") else ["server"]

# Triton picks its mode when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        from interpreter import quicken

        quicken()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    parts = [line for line in lines if line and not line.startswith("#")]
    for item in items:
        if any(part in item.nodeid for part in parts):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    # gloo's threads poll until their closed engines have been collected.
    if len(list(Path("/proc/self/task").glob("*"))) > 100:
        gc.unfreeze()
        gc.collect()


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    from heads import Drafters  # loads transformers, which not every test needs

    shared = tmp_path_factory.getbasetemp().parent if "PYTEST_XDIST_WORKER" in os.environ else None
    return Drafters(tmp_path_factory.mktemp("drafters"), shared)


@pytest.fixture(scope="session", autouse=True)
def each_start_up_check_once():
    """Their inputs are seeded, so the same C++ kernels need not pass them again at the same shapes."""
    from spillgate.engine.startup import backends

    check, passed = backends._checked, set()

    def checked(kernels, device, shapes):
        code = *filter(callable, vars(type(kernels)).values()), backends.run_check  # which a test may have replaced
        case = kernels.name, repr(shapes), *backends.CHECKS, *code
        if case not in passed:
            check(kernels, device, shapes)
            if kernels.name.startswith("cpu") and not kernels.fast_paths.failed:
                passed.add(case)
        return kernels

    backends._checked = checked
