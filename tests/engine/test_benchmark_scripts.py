"""Nothing else runs these scripts, so a move or a rename would break them unseen."""

import importlib
from pathlib import Path

import pytest

pytest.importorskip("fastapi")

from spillgate.engine import EngineConfig
from spillgate.engine.devices.cpu import CpuDevice

SCRIPTS = sorted(path.stem for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports(name):
    assert importlib.import_module(name).__doc__


def test_products_are_timed(llama, capsys):
    importlib.import_module("product_speed").report(EngineConfig(model=str(llama[0])), CpuDevice(), [1])
    assert "GB/s" in capsys.readouterr().out
