"""Random adapters, as PEFT makes and saves them."""

import json
import re
import warnings
from copy import deepcopy
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from spillgate.engine import Request, SamplingParams
from spillgate.engine.api import Adapter
from tiny import logprobs_of, run


def save_adapter(folder, base, seed=0, **options):
    """The adapter, and PEFT's model with it. A fresh B is zero, which would hide any fault."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        tuned = get_peft_model(deepcopy(base), LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
        for name, weight in tuned.named_parameters():
            if "lora_" in name:
                weight.normal_(std=0.08)
        tuned.save_pretrained(folder)
    return Adapter(folder.name, str(folder)), tuned.eval()


def write_adapter(folder, modules, rank, seed=0, std=0.08, dtype=torch.float32):
    """Without PEFT, where no oracle is needed. `modules` gives the outputs and inputs of each."""
    random, tensors = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs) in modules.items():
        for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
            values = torch.empty(shape).uniform_(-2 * std, 2 * std, generator=random)
            tensors[f"base_model.model.{name}.lora_{factor}.weight"] = values.to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return Adapter(folder.name, str(folder))


def projections(model_folder, layer=r"\d+"):
    """The `modules` that a checkpoint has, but for its experts and its vision tower."""
    pattern = rf"^(?!.*vis).*layers\.{layer}\.\w+\.\w+_proj\w*\.weight$"
    with safe_open(Path(model_folder, "model.safetensors"), "pt") as file:
        names = [name for name in file.keys() if re.search(pattern, name)]  # noqa: SIM118
        return {name.removesuffix(".weight"): file.get_slice(name).get_shape() for name in names}


def worst_errors(engine, prompt, cases):
    """For each (adapter, model), all in one batch: over the prompt's logprobs and those of three tokens after it."""
    sampling = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    requests = [Request(id=str(at), prompt=prompt, sampling=sampling, adapter=each[0]) for at, each in enumerate(cases)]
    results, errors = run(engine, *requests), []
    for at, (_, model) in enumerate(cases):
        outputs = results[str(at), 0]
        assert not outputs[-1].error, outputs[-1].error
        tokens = prompt + [token for output in outputs for token in output.token_ids]
        scores = outputs[0].prefill.logprobs + [score for output in outputs for score in output.logprobs]
        right = logprobs_of(model, tokens)[range(len(tokens) - 1), tokens[1:]]
        errors.append(float((torch.tensor([score.logprob for score in scores]) - right).abs().max()))
    return errors
