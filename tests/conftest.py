import importlib.util
import os
import sys
import types
from pathlib import Path

import pytest
import torch

# `pytest -m gpu` also runs straight from a checkout, on a machine with no compiler and no HTTP packages.
if importlib.util.find_spec("spillgate") is None:
    sys.modules["spillgate"] = types.ModuleType("spillgate")
    sys.modules["spillgate"].__path__ = [str(Path(__file__).parent.parent)]
collect_ignore = [] if importlib.util.find_spec("fastapi") else ["server"]

# Triton picks its mode when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    from heads import Drafters  # loads transformers, which not every test needs

    return Drafters(tmp_path_factory.mktemp("drafters"))
