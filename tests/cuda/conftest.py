import pytest
import torch

from tiny import save_tiny_model


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A tiny model whose heads FlashInfer can take: its folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("qwen")
    return folder, save_tiny_model(folder, "qwen3", head_dim=64)


@pytest.fixture
def interpreted():
    if torch.cuda.is_available():
        pytest.skip("Triton is not interpreted on a machine with a GPU")
    pytest.importorskip("triton")
