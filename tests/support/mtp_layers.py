"""Step and MiMo-V2 with three MTP layers, made of transformers' own layers and saved as they are published.

Each layer runs over all rows at their own positions, with the tokens shifted one further: no cache, and no carrying.
"""

import torch
from torch import nn

from layouts import config_in, tensors_in, write
from tiny import SHAPE, STEP, save_tiny_model

DEPTH, WIDTH, FIRST = 3, SHAPE["hidden_size"], 3


class MtpLayer(nn.Module):
    def __init__(self, folder, family, seed, **fields):
        super().__init__()
        if family == "step":
            fields |= {name: values[:1] for name, values in STEP.items() if isinstance(values, list)}
            fields["moe_layers_enum"] = ""
        else:
            fields |= {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]}
        model = save_tiny_model(folder, family, **fields)
        self.body, self.head = getattr(model.model, "language_model", model.model), model.lm_head
        self.enorm, self.hnorm = (type(self.body.norm)(WIDTH, norm_eps(model)) for _ in range(2))
        self.eh_proj = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        torch.manual_seed(seed)
        for parameter in self.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape)


def norm_eps(model):
    return model.config.get_text_config().rms_norm_eps


def states_of(body, **inputs):
    """Before the final norm, and after it."""
    entering = []
    with body.norm.register_forward_pre_hook(lambda _, given: entering.extend(given)):
        final = body(**inputs, use_cache=False).last_hidden_state
    return entering[0], final


class WithMtpLayers:
    def __init__(self, folder, family, **fields):
        self.folder, self.family, self.fields = folder, family, fields
        self.layers = nn.ModuleList(MtpLayer(folder, family, seed, **fields) for seed in range(DEPTH))
        self.target = save_tiny_model(folder, family, **fields).requires_grad_(False)
        self.body = getattr(self.target.model, "language_model", self.target.model)

    def features(self, texts):
        return states_of(self.body, input_ids=texts)[self.family != "step"]

    def run(self, depth, states, tokens):
        """The layer's own states, and its logits."""
        layer = self.layers[depth]
        both = torch.cat([layer.enorm(self.body.embed_tokens(tokens)), layer.hnorm(states)], -1)
        left, final = states_of(layer.body, inputs_embeds=layer.eh_proj(both))
        return (left, layer.head(final)) if self.family == "step" else (final, self.target.lm_head(final))

    @torch.no_grad()
    def draft(self, tokens, count, bias=0):
        text = torch.tensor([tokens])
        states = self.features(text[:, :-1])
        for place in range(count):
            depth = min(place, DEPTH - 1)
            left, logits = self.run(depth, states, text[:, depth + 1 :])
            if place >= DEPTH - 1:  # the last layer goes on from its own state
                states = torch.cat([states, left[:, -1:]], 1)
            elif self.family == "step":
                states = left
            text = torch.cat([text, (logits[:, -1:] + bias).argmax(-1)], 1)
        return text[0, len(tokens) :].tolist()

    def save(self):
        self.target.save_pretrained(self.folder)
        config, tensors, is_step = config_in(self.folder), tensors_in(self.folder), self.family == "step"
        if is_step:  # as Step-3.5: no vision, and lists that go on for the MTP layers
            tensors = {name: each for name, each in tensors.items() if name.startswith(("model.", "lm_head"))}
            config = SHAPE | STEP | self.fields
            config |= {name: each + each[:1] * DEPTH for name, each in STEP.items() if isinstance(each, list)}
            config |= {"architectures": ["Step3p5ForCausalLM"], "model_type": "step3p5", "num_hidden_layers": FIRST}
            config |= {"num_nextn_predict_layers": DEPTH, "num_attention_groups": config.pop("num_key_value_heads")}
        for depth, layer in enumerate(self.layers):
            own = dict(layer.body.layers[0].named_parameters())
            own |= {f"{name}.weight": getattr(layer, name).weight for name in ("enorm", "hnorm", "eh_proj")}
            if is_step:
                own["transformer.shared_head.norm.weight"] = layer.body.norm.weight
                own["transformer.shared_head.output.weight"] = layer.head.weight
            else:
                own["final_layernorm.weight"] = layer.body.norm.weight
                own["pre_mlp_layernorm.weight"] = own.pop("post_attention_layernorm.weight")
                own["self_attn.attention_sink_bias"] = own.pop("self_attn.sinks")
            prefix = f"model.layers.{FIRST + depth}" if is_step else f"model.mtp.layers.{depth}"
            tensors |= {f"{prefix}.{name}": each.detach() for name, each in own.items()}
        return write(self.folder, config, tensors)
