"""Tiny random models that take images, with their processors, and what transformers makes of a conversation."""

import base64
import json
from io import BytesIO

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from serving import save_byte_level_tokenizer
from tiny import DELTA, GEMMA, SHAPE, SPREADS, STEP

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.content is string %}:{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARK' if p.type == 'image' else p.text }}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)
SIGLIP = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
QWEN |= {"num_position_embeddings": 16}
AXES = {"rope_type": "default", "rope_theta": 100.0}
QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN_PROCESSOR = "Qwen2VLImageProcessorPil", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}, {}
# The text model's fields, the whole's, the special tokens, what the template writes, and the processor.
SEEING = {
    "idefics3": (
        {"model_type": "llama", "pad_token_id": 0},
        {"vision_config": SIGLIP | {"image_size": 32, "patch_size": 4}, "scale_factor": 2, "pad_token_id": 0},
        {"image_token": "<image>", "fake_token": "<fake_token_around_image>", "end_token": "<end_of_utterance>"},
        "<image>",
        (
            "Idefics3ImageProcessorPil",
            {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
            {"image_seq_len": 16},
        ),
    ),
    "qwen3_vl": (
        {"head_dim": 32, "num_hidden_layers": 3, "rope_parameters": AXES | {"mrope_section": [8, 4, 4]}},
        {"vision_config": QWEN | {"deepstack_visual_indexes": [0, 1]}},
        QWEN_TOKENS,
        "(<|image_pad|>)",
        QWEN_PROCESSOR,
    ),
    "qwen3_5": (
        DELTA
        | {
            "num_hidden_layers": 3,
            "rope_parameters": AXES | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
        },
        {"vision_config": QWEN},
        QWEN_TOKENS,
        "(<|image_pad|>)",
        QWEN_PROCESSOR,
    ),
    "gemma3": (
        GEMMA | {"num_hidden_layers": 3},
        {"vision_config": SIGLIP | {"image_size": 40, "patch_size": 4}, "mm_tokens_per_image": 25},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        ("Gemma3ImageProcessorPil", {"size": {"height": 40, "width": 40}}, {"image_seq_length": 25}),
    ),
    "step3p7": (  # its processor needs torchvision
        STEP | {"num_hidden_layers": 3},
        {"vision_config": {"width": 8, "layers": 1, "heads": 2, "image_size": 728}},
        {"image_token": "<im_patch>"},
        "<im_patch>",
        ("Step3p7ImageProcessor", {}, {}),
    ),
}


class Seeing:
    def __init__(self, folder, kind):
        text, whole, tokens, mark, (processing, options, own) = SEEING[kind]
        self.folder, self.template = folder, TEMPLATE.replace("MARK", mark)
        save_byte_level_tokenizer(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, extra_special_tokens=tokens, chat_template=self.template
        )
        tokenizer.save_pretrained(folder)
        cls = getattr(transformers, PROCESSOR_MAPPING_NAMES[kind])
        images = getattr(transformers, processing)(**options)
        # As they are published: Step has neither file, and Qwen only the first, under its class's older name.
        older = {"image_processor_type": "Qwen2VLImageProcessorFast"} if "qwen" in kind else {}
        for name, settings in ("preprocessor", options and images.to_dict() | older), ("processor", own):
            if settings:
                (folder / f"{name}_config.json").write_text(json.dumps(settings))
        without_video = type(
            cls.__name__, (cls,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])}
        )
        self.processor = without_video(images, tokenizer, **own)

        torch.manual_seed(0)
        text = SHAPE | {"vocab_size": 416, "max_position_embeddings": 2048} | text
        config = transformers.AutoConfig.for_model(
            kind, text_config=text, image_token_id=tokenizer.image_token_id, **whole
        )
        self.model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                parameter.normal_(
                    *SPREADS.get(name.rpartition(".")[2], (float("norm" in name and "bias" not in name), 0.15))
                )
        self.model.save_pretrained(folder)

    def inputs(self, content, after=()):
        """For a user's texts and PIL images, and then the tokens `after` the prompt."""
        parts = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in content]
        prompt = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
        )
        images = [each for each in content if not isinstance(each, str)]
        inputs = dict(self.processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt"))
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.tensor([after], dtype=torch.long) * (name == "input_ids")], 1)
        inputs.pop("attention_mask")
        return inputs

    @torch.no_grad()
    def logprobs(self, content, reply):
        """A row for each token of the reply."""
        return (
            self.model(**self.inputs(content, reply), use_cache=False).logits[0, -len(reply) - 1 : -1].log_softmax(-1)
        )


def picture(seed, width=48, height=32):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def parts_of(content):
    return [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": data_url(file_of(each))}}
        for each in content
    ]
