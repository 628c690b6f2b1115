"""Tries each model type that the survey found to match, with the options that its usual config leaves as they are.

    make bench NAME=survey_options              # every such type
    make bench NAME=survey_options ARGS=llama   # these

All of a type's options are changed at once. If that is refused or wrong, they are halved until the cause is found.
The exit code is 1 if any model is wrong.
"""

import dataclasses
import re
import sys
from functools import partial

import transformers

from spillgate.engine import StartupError
from spillgate.engine.startup import backends
from survey import PAGE, largest_error, prepare, reason, save_tiny, start, tiny_config, try_apart
from tiny import logprobs_of, random_prompt

_IDLE = re.compile(r"drop|init|aux_loss|z_loss|jitter|use_cache|^output_|^is_(encoder_)?decoder|cross_attention")
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_YARN |= {"mscale": 0.7, "mscale_all_dim": 1.3, "short_mscale": 1.0, "long_mscale": 1.3}


def options(config):
    """Another value for each switch, number, activation and special token, and for RoPE."""
    usual, changed = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}, {}
    for field in dataclasses.fields(config):
        name, value, kind = field.name, vars(config).get(field.name), str(field.type)
        if name in usual or _IDLE.search(name):
            continue
        if isinstance(value, bool) or (value is None and "bool" in kind):
            changed[name] = not value
        elif name.endswith("eps") and value:
            changed[name] = 0.01
        elif isinstance(value, float) or (value is None and "float" in kind and "list" not in kind):
            changed[name] = value * 0.5 if value else 1.5
        elif value in ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh"):
            changed[name] = "relu"
        elif re.search("token_(id|index)$", name) and "int" in kind:
            changed[name] = random_prompt(0, 75)[30 + len(changed) % 40]  # so it is in a prompt
    if rope := getattr(config, "rope_parameters", None):
        by_layer = {kind: each | _YARN for kind, each in rope.items() if isinstance(each, dict)}
        changed["rope_parameters"] = by_layer or rope | _YARN
    return changed


def try_options(model_type, impl, folder):
    config = tiny_config(transformers.AutoConfig.for_model(model_type), {})
    text = config.get_text_config(decoder=True)
    holder = next((name for name in config.sub_configs if getattr(config, name) is text), None)

    def faults(changes):
        """A verdict for each option that does not match."""
        try:
            model = save_tiny(model_type, folder, **{holder: changes} if holder else changes)
            assert logprobs_of(model, random_prompt(0, 83)).isfinite().all()
        except Exception:
            fault = "untried", ""
        else:
            try:
                with start(folder, model_impl=impl) as engine:
                    error = largest_error(engine, model)
                fault = None if error < 1e-3 else ("wrong", f"a logprob is off by {error:.2g}")
            except StartupError as refusal:
                fault = "refused", reason(refusal)
            except Exception as error:
                fault = "wrong", f"it failed with {type(error).__name__}: {reason(error)}"
        if not fault:
            return []
        items = list(changes.items())
        halves = [dict(items[::2]), dict(items[1::2])] if len(items) > 1 else []
        return [each for half in halves for each in faults(half)] or [(fault[0], " and ".join(changes), fault[1])]

    found = faults(changes := options(text))
    lines = "".join(f"\n  {verdict} with {names}: {why}".removesuffix(": ") for verdict, names, why in found)
    return "wrong" if any(each[0] == "wrong" for each in found) else "sound", f"with {len(changes)} options{lines}"


def main():
    matches = dict(re.findall(r"^\| `(\S+)`[^|]*\| (native|fallback) \|", PAGE.read_text(), re.MULTILINE))
    if unknown := set(sys.argv[1:]).difference(matches):
        sys.exit(f"the survey has found no match of type {min(unknown)}")
    prepare()
    backends._checked = lambda kernels, device, shapes: kernels  # nearly all of a start, and the survey has done it
    verdicts = []
    for name in sys.argv[1:] or matches:
        verdict, why = try_apart(partial(try_options, name, "native" if matches[name] == "native" else "transformers"))
        print(name, verdict, why, flush=True)
        verdicts.append(verdict)
    return int("wrong" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
