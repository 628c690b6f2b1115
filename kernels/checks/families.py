"""The sizes of published models that between them need every optional check, for when no model is at hand."""

from dataclasses import replace

import torch

from spillgate.kernels.blocks import MXFP4
from spillgate.kernels.formats import Encoding
from spillgate.kernels.shapes import AttentionKind, CompressedShape, Shapes
from spillgate.kernels.types import Activation, Indexer, MlaShape, Recurrent


def _shapes(inputs: int, kind: AttentionKind) -> Shapes:
    return Shapes(
        dtype=torch.bfloat16,
        inputs=inputs,
        outputs=1024,
        heads=kind.heads,
        kv_heads=kind.kv_heads,
        head_size=kind.head_size,
        vocab_size=1024,
        page_size=16,
        attentions=(kind,),
    )


_SCOUT = AttentionKind(heads=40, kv_heads=8, head_size=128, rotated=0)
FAMILIES = {
    "Gemma-3-4B": replace(
        _shapes(2560, AttentionKind(heads=8, kv_heads=4, head_size=256, rotated=256, window=1024)),
        activations=(Activation.tanh_gelu(),),
        post_norms=True,
    ),
    "Gemma-4-26B-A4B": replace(
        _shapes(2816, AttentionKind(heads=16, kv_heads=2, head_size=512, rotated=512, shared=True)),
        head_norms=True,
        stream_scales=True,
        logit_cap=30.0,
        expert_gains=True,
    ),
    "Llama-4-Scout": replace(
        _shapes(5120, _SCOUT),
        attentions=(
            replace(_SCOUT, ramp=True),
            replace(_SCOUT, rotated=128, interleaved=True, window=8192, chunked=True),
        ),
    ),
    "MiMo-V2-Flash": _shapes(
        4096, AttentionKind(heads=64, kv_heads=8, head_size=192, value_size=128, rotated=64, window=129, sinks=True)
    ),
    "Phi-4-mini": replace(
        _shapes(3072, AttentionKind(heads=24, kv_heads=8, head_size=128, rotated=96, long=True)), adapters=True
    ),
    "Nemotron-3-Nano": replace(
        _shapes(2688, AttentionKind(heads=32, kv_heads=2, head_size=128, rotated=0)), qk_norm=False, squared_relu=True
    ),
    "gpt-oss-20b": replace(
        _shapes(2880, AttentionKind(heads=64, kv_heads=8, head_size=64, rotated=64, window=128, sinks=True)),
        qk_norm=False,
        activations=(Activation.offset(1.702, 7),),
        expert_bias=True,
        published=(MXFP4,),
    ),
    "Step-3.5-Flash": replace(
        _shapes(4096, AttentionKind(heads=96, kv_heads=8, head_size=128, rotated=128, window=512)),
        activations=(Activation.clamped(7),),
        gates=True,
    ),
    "Granite-4.0-H-Tiny": replace(
        _shapes(1536, AttentionKind(heads=12, kv_heads=4, head_size=128, rotated=0)),
        qk_norm=False,
        recurrent=Recurrent(heads=48, key_heads=1, key_size=128, value_size=64, taps=4, delta=False),
    ),
    "Qwen3-Next-80B": replace(
        _shapes(2048, AttentionKind(heads=16, kv_heads=2, head_size=256, rotated=64)),
        gates=True,
        recurrent=Recurrent(heads=32, key_heads=16, key_size=128, value_size=128, taps=4, delta=True),
    ),
}

_QWEN3_4B = replace(_shapes(2560, AttentionKind(heads=32, kv_heads=8, head_size=128, rotated=128)), attentions=())
SPARSE_FAMILIES = {
    "Qwen3-4B": replace(_QWEN3_4B, selected=1024),
    "DeepSeek-V3.2": replace(
        _QWEN3_4B,
        head_size=64,
        latent=MlaShape(128, 512, 128, 128, True),
        indexer=Indexer(64, 128, False),
        selected=2048,
    ),
}

_V4 = CompressedShape(
    heads=64, size=512, rotated=64, window=128, ratios=(4,), index_heads=64, index_size=128, picks=512
)
_ROUNDED = Encoding.MXFP8, Encoding.NVFP4, Encoding.MXFP4
FAMILIES |= {
    "DeepSeek-V4-Flash": replace(
        _QWEN3_4B, inputs=4096, experts=256, picks=6, compressed=replace(_V4, dense_ratios=(128,), overlaps=True)
    ),
    "DeepSeek-V4.1-Flash": replace(
        _QWEN3_4B,
        inputs=5120,
        experts=384,
        picks=6,
        compressed=replace(_V4, ratios=(2, 1), index_heads=32, candidates=2048, block_size=8, encodings=_ROUNDED),
    ),
}
