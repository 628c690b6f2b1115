"""`spillgate quantize`: round a model to 4 bits once, with calibration, and write it as a checkpoint."""

import gc
import random
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import Progress

from spillgate.engine import Engine, EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.checkpoints import hub
from spillgate.engine.checkpoints.error_feedback import round_layers
from spillgate.engine.checkpoints.schemes import declared_quantization
from spillgate.engine.checkpoints.tensor_files import TensorFiles
from spillgate.engine.checkpoints.writing import write_compressed
from spillgate.engine.config import setting
from spillgate.engine.errors import format_bytes
from spillgate.engine.models.spec import ModelSpec, load_spec
from spillgate.engine.startup.loading import fetch_description
from spillgate.server.cli import flags
from spillgate.server.text.loading import load_tokenizer

_SEQUENCE = 256  # tokens
_COPIED = [
    *hub.TOKENIZER_FILES,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "generation_config.json",
    "LICENSE",
]


@dataclass(frozen=True, kw_only=True)
class QuantizeConfig:
    """Round a model's layers to 4 bits, calibrated on text that it writes itself, into a compressed-tensors folder."""

    model: str = field(metadata={"help": "a Hugging Face model id, or a folder"})
    output: str | None = setting(None, "the folder to write (default: the model's name, with -int4)")
    revision: str | None = setting(None, "the model's branch, tag or commit")
    tokens: int = setting(2**13, "how much text to calibrate on", unit="tokens")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "where the work is done; auto takes a GPU if there is one")


def main(argv: list[str]) -> int:
    config = flags.parse(QuantizeConfig, argv, command="quantize")
    if config.tokens < _SEQUENCE:
        raise StartupError(f"--tokens must be at least {_SEQUENCE}")
    name = Path(config.model).resolve().name
    out = hub.expand_home(config.output or f"{name}-int4")
    try:
        if out.exists() and any(out.iterdir()):
            raise StartupError(f"{out} is not empty; name another folder with --output")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as draft:  # whole, or not at all
            (folder := Path(draft, "model")).mkdir()
            _quantize(config, folder)
            folder.replace(out)
    except OSError as error:
        raise StartupError(f"cannot write {out}: {error.strerror or error}") from error
    size = format_bytes(sum(path.stat().st_size for path in out.glob("*.safetensors")))
    print(f"Wrote {size} to {out}. Serve it with `spillgate serve {out}`.")
    return 0


def _quantize(config: QuantizeConfig, out: Path) -> None:
    from transformers import AutoModelForCausalLM

    settings = EngineConfig(model=config.model, revision=config.revision, device=config.device)
    if hub.holds_adapter(settings.named_source):
        raise StartupError(f"{config.model} holds an adapter; quantize its base, and serve both with --lora-modules")
    folder = fetch_description(settings)
    spec = _quantizable_spec(folder)
    files = hub.fetch_weights(settings.source)
    device = torch.device("cpu" if config.device == "cpu" or not torch.cuda.is_available() else "cuda")
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", attn_implementation="sdpa")
    names: dict[torch.nn.Module, str] = {
        module: name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)
    }
    layers, stored = model.get_decoder().layers, TensorFiles(files)
    if any(f"{names[each]}.weight" not in stored for each in layers.modules() if each in names):
        raise StartupError(f"{spec.architecture} cannot be quantized here: transformers renames its tensors")

    with Progress(console=Console(stderr=True)) as progress:
        text = _write_text(settings, spec, config.tokens // _SEQUENCE, progress)
        gc.collect()  # the engine's memory
        results = progress.track(round_layers(model, layers, text, device), len(layers), description="Rounding layers")
        rounded = {names[module]: weight for layer in results for module, weight in layer.items()}
    unrounded = [name for name in names.values() if name not in rounded]
    write_compressed(out, folder / "config.json", files, rounded, unrounded)
    folder = hub.fetch(settings.source, _COPIED)
    for name in [name for name in _COPIED if (folder / name).exists()]:
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, out / name)


def _quantizable_spec(folder: Path) -> ModelSpec:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

    if declared_quantization(folder):
        raise StartupError("this model is quantized already; take the original")
    spec = load_spec(folder)
    lacking: dict[str, object]
    lacking = {"experts": spec.experts, "recurrent layers": spec.recurrence, "latent attention": spec.latent}
    lacking |= {"per-layer embeddings": spec.layer_input_size, "layers that share their KV": spec.kv_sources}
    lacking["no text-only class in transformers"] = (
        hub.read_json(folder / "config.json").get("model_type") not in CAUSAL
    )
    if part := next((name for name, present in lacking.items() if present), None):
        raise StartupError(f"a model with {part} cannot be calibrated yet; serve it with --quantization int4")
    return spec


def _write_text(settings: EngineConfig, spec: ModelSpec, count: int, progress: Progress) -> torch.Tensor:
    """Each sequence goes on from a random token, so together they range over what the model knows."""
    rng, length = random.Random(0), min(_SEQUENCE, spec.context_length)
    opening = load_tokenizer(settings).encode("", True)[:1]  # its BOS, if it has one
    texts = [[*opening, rng.randrange(spec.vocab_size)] for _ in range(count)]
    task = progress.add_task("Writing text", total=count * (length - len(texts[0])))
    plain = replace(settings, max_model_len=length, generation_config="vllm", speculative_config={"method": "none"})
    with Engine(plain) as engine:
        for number, text in enumerate(texts):
            sampling = SamplingParams(max_tokens=length - len(text), ignore_eos=True, seed=number)
            engine.add(Request(id=str(number), prompt=text[:], sampling=sampling))
        while engine.busy:
            for output in engine.step():
                if output.error:
                    raise StartupError(f"the model cannot write its calibration text: {output.error}")
                texts[int(output.request_id)] += output.token_ids
                progress.advance(task, len(output.token_ids))
    return torch.tensor(texts)
