"""Tiny embedders and rerankers as sentence-transformers saved them, and what it made of some texts.

embedders.json holds their JSON files and the shapes of their tensors, whose values follow from their names. To write
it anew, install sentence-transformers and run this file.
"""

import json
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from serving import CHATML, save_byte_level_tokenizer

RECORD = Path(__file__).with_suffix(".json")
QUERY = "Where did the cat sit?"
TEXTS = ["the cat sat on a mat", "Hello world, " * 9 + "one Dog", "x", "a <pad> dog", "one cat and one dog " * 60]
PAIRED = (
    "<|start|>Judge this.{% for role in ['system', 'query', 'document'] %}\n{{ role }}: "
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first | default('search') }}"
    "{% endfor %}<|end|>\n<|start|>assistant\n"
)


@cache
def record():
    return json.loads(RECORD.read_text())


def save(name, folder):
    """Returns what sentence-transformers gave for TEXTS, or for QUERY with each of them. It cuts the last."""
    model = record()["models"][name]
    for path, content in model["files"].items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        if path.endswith(".safetensors"):
            _save_tensors(content, folder / path)
        else:
            content = record()["tokenizers"][content] if path == "tokenizer.json" else content
            (folder / path).write_text(json.dumps(content) if path.endswith(".json") else content)
    return np.array(model["results"])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _save_tensors(shapes, path):
    def values(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.25, shape)
        return (noise + (len(shape) == 1 and name.endswith("weight"))).astype(np.float32)

    save_file({name: values(name, shape) for name, shape in shapes.items()}, path, {"format": "pt"})


def _encoder_tokenizer(folder, kind):
    import transformers

    words = "the cat dog sat on a mat one and hello world where did sit , ? < > x".split()  # noqa: SIM905
    pieces = [*words, *"abcdefghijklmnopqrstuvwxyzDHW"]
    if kind == "bert":
        tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *(f"##{p}" for p in pieces)])
        tokenizer = transformers.BertTokenizer({token: at for at, token in enumerate(tokens)}, model_max_length=150)
    else:
        tokens = dict.fromkeys(["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *pieces, *(f"▁{p}" for p in pieces)])
        tokenizer = transformers.XLMRobertaTokenizer([(token, -1.0) for token in tokens], model_max_length=150)
    tokenizer.save_pretrained(folder)


def _backbone(folder, kind, head, **fields):
    import transformers

    fields |= {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 3, "num_attention_heads": 2}
    if kind == "qwen3":
        save_byte_level_tokenizer(folder, pad_token="<|pad|>", chat_template=fields.pop("template"))
        fields |= {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 150, "pad_token_id": 0}
    else:
        _encoder_tokenizer(folder, "xlm-roberta" if kind == "xlm-roberta" else "bert")
        fields |= {"max_position_embeddings": 152, "pad_token_id": int(kind == "xlm-roberta")}
    if kind == "modernbert":
        fields |= {
            "local_attention": 12,
            **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2),
        }
    config = transformers.AutoConfig.for_model(kind, vocab_size=330, num_labels=1, **fields)
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(folder)
    return str(folder)


def _models():
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer

    def embedder(path, *modules, max_seq_length=None, **options):
        return SentenceTransformer(modules=[Transformer(path, max_seq_length=max_seq_length), *modules], **options)

    def stacked(path):
        last = Dense(24, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
        hidden = Dense(40, 24, bias=False, activation_function=torch.nn.GELU())
        return CrossEncoder(modules=[Transformer(path), Pooling(40, "cls"), hidden, LayerNorm(24), last])

    classifier = "ForSequenceClassification"
    every_mode, last = Pooling(40, Pooling.POOLING_MODES), Pooling(40, "lasttoken")
    prompts = {"prompts": {"query": "where ", "document": "the dog "}, "default_prompt_name": "document"}
    return {
        "bert": ("bert", "", {}, lambda path: embedder(path, every_mode, Dense(240, 12), Normalize(), **prompts)),
        "xlm-roberta": ("xlm-roberta", "", {}, lambda path: embedder(path, Pooling(40), max_seq_length=100)),
        "modernbert": ("modernbert", "", {}, lambda path: embedder(path, Pooling(40, "cls"), Normalize())),
        "qwen3": ("qwen3", "", {"template": None}, lambda path: embedder(path, last, Normalize())),
        "qwen3-chat": ("qwen3", "", {"template": CHATML}, lambda path: embedder(path, last, Dense(40, 8), **prompts)),
        "bert-reranker": ("bert", classifier, {}, lambda path: CrossEncoder(path, activation_fn=torch.nn.Identity())),
        "xlm-roberta-reranker": ("xlm-roberta", classifier, {"type_vocab_size": 1}, CrossEncoder),
        "modernbert-reranker": ("modernbert", classifier, {"classifier_pooling": "mean"}, CrossEncoder),
        "stacked-reranker": ("modernbert", "", {"hidden_activation": "silu", "norm_bias": True}, stacked),
        "qwen3-reranker": ("qwen3", "ForCausalLM", {"template": PAIRED}, _logit_reranker),
        "qwen3-classifier": ("qwen3", classifier, {"template": PAIRED}, CrossEncoder),
    }  # fmt: skip


def _logit_reranker(path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    return CrossEncoder(modules=[Transformer(path, transformer_task="text-generation"), LogitScore(70, 90)])


def _write():
    import sentence_transformers

    tokenizers, models = [], {}
    for name, (kind, head, fields, build) in _models().items():
        with tempfile.TemporaryDirectory() as bare, tempfile.TemporaryDirectory() as saved:
            model, files = build(_backbone(Path(bare), kind, head, **fields)), {}
            model.save(saved, create_model_card=False)
            for path in sorted(each for each in Path(saved).rglob("*") if each.is_file()):
                if path.suffix == ".safetensors":
                    content = {name: tensor.shape for name, tensor in load_file(path).items()}
                    _save_tensors(content, path)
                else:
                    content = json.loads(path.read_text()) if path.suffix == ".json" else path.read_text()
                if path.name == "tokenizer.json":
                    tokenizers += [content] * (content not in tokenizers)
                    content = tokenizers.index(content)
                files[str(path.relative_to(saved))] = content
            model = type(model)(saved)
            results = (
                model.predict([(QUERY, text) for text in TEXTS]) if hasattr(model, "predict") else model.encode(TEXTS)
            )
        models[name] = {"files": files, "results": results.astype(float).round(6).tolist()}
    written = {"sentence_transformers": sentence_transformers.__version__, "tokenizers": tokenizers, "models": models}
    RECORD.write_text(json.dumps(written, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    _write()
