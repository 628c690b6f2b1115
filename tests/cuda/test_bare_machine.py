"""A GPU machine may have only torch, Triton, transformers and pytest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HIDDEN = """anthropic fastapi flashinfer httptools hypothesis llguidance matplotlib mooncake msgspec openai
prometheus_client psutil pydantic starlette uvicorn uvloop valkey vllm_router xdist zlib_ng zmq"""


def test_the_gpu_tests_are_collected_without_the_servers_packages():
    pytest.importorskip("triton")
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({HIDDEN.split()})); sys.exit(pytest.main())"
    done = subprocess.run(
        [sys.executable, "-c", script, "-m", "gpu", "--collect-only", "-qq"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:]
    assert {"tests/cuda/test_on_gpu.py:", "tests/engine/test_fast_start.py:"} <= set(done.stdout.split())
