"""The drafters in DeepSeek-V4's and V4.1's checkpoints: window-only layers of their kind, under the names `mtp.N`."""

import torch
from torch import Tensor

from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.drafters.base import Drafter, SampleStep, Vocabulary, next_embeddings, normed
from spillgate.engine.models.drafters.dflash import BlockDrafter
from spillgate.engine.models.hyper_stack import HyperStack
from spillgate.engine.models.layers.dense import Linear, load_norm
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights


class StreamsMtp(Drafter):
    """A layer for `MultiLayerMtp`. Its state is all the residual streams, and each of them gets the token."""

    def __init__(self, spec: ModelSpec, weights: Weights, target: Decoder, ahead: int) -> None:
        assert spec.streams
        name, width, count = f"mtp.{spec.first_layer - target.spec.layers}", spec.hidden_size, spec.streams.count
        self.spec, self._target, self._ahead, self._shape = spec, target, ahead, (count, width)
        self.state_size = self.aux_size = count * width
        self.aux_layers = (target.spec.layers,)
        weights.follow(spec.renames)
        self._token_norm, self._state_norm = (load_norm(spec, weights, f"{name}.{part}norm") for part in "eh")
        self._token, self._state = (Linear(weights, {f"{name}.{part}_proj": width}, width, bias=False) for part in "eh")
        self._stack = HyperStack(spec, weights, [name], f"{name}.norm", f"{name}.hc_head")
        self._each_stream = weights.constant(torch.eye(count))

    def forward(self, step: ForwardBatch, previous: Tensor, states: Tensor) -> None:
        streams, hidden = states.unflatten(1, self._shape), self._fuse(step, previous, states)
        self._stack(step, streams, hidden)

    def cache(self, step: ForwardBatch, previous: Tensor) -> None:
        states = step.arena.take(*previous.shape, dtype=previous.dtype)
        hidden = self._fuse(step, previous, states)
        self._stack.cache_first(step, states.unflatten(1, self._shape), hidden)

    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        kernels, streams, head, live = step.kernels, states.unflatten(1, self._shape), self._stack.head, step.rows.live
        assert head
        mixes = step.arena.take(len(states), self._shape[0], dtype=torch.float32)
        hidden = step.arena.take(len(states), self._shape[1], dtype=states.dtype)
        scratch = step.arena.take(kernels.mixing_scratch(len(states)), dtype=torch.uint8)
        kernels.weigh_streams(mixes, streams, head, live, scratch)
        kernels.collapse_streams(hidden, streams, mixes, self._stack.final_norm, live)
        return step.product(hidden, self._target.head)

    def _fuse(self, step: ForwardBatch, previous: Tensor, out: Tensor) -> Tensor:
        """Returns a spare buffer of one stream's width."""
        kernels, live, streams = step.kernels, step.batch.rows.live, previous.unflatten(1, self._shape)
        x = step.arena.take(len(out), self._shape[1], dtype=out.dtype)
        with step.arena.frame():
            embedded = next_embeddings(step, self._target.embedding, x, self._ahead)
            token, fused = self._token(step, normed(step, embedded, self._token_norm)), embedded
            for only, stream in zip(self._each_stream, out.split(self._shape[1], 1), strict=True):
                kernels.collapse_streams(x, streams, only.expand(len(x), -1), self._state_norm, live)
                self._state(step, x, out=fused)
                kernels.add_rms_norm(x, fused, token, self._state_norm, live)  # for its sum alone
                step.copy(stream, fused)
        return x


class StreamsDSpark(BlockDrafter):
    """It reads the mean of the model's streams. Its window holds the block, and the model's window before that."""

    keeps_window_only = True

    def _load_layers(self, weights: Weights, target: Decoder) -> None:
        names = [f"mtp.{layer}" for layer in range(self.spec.layers)]
        theirs = {
            "^fc": "mtp.0.main_proj",
            "^hidden_norm": "mtp.0.main_norm",
            "^markov_head": f"{names[-1]}.markov_head",
        }
        theirs |= {"markov_w1": "embed", "markov_w2": "head"}
        weights.follow([*(Rename(*each) for each in theirs.items()), *self.spec.renames])
        self._stack = HyperStack(self.spec, weights, names, f"{names[-1]}.norm", f"{names[-1]}.hc_head")
        self._vocabulary = Vocabulary(weights, target, self.spec, self.state_size, None)
