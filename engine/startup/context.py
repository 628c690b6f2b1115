"""What context parallelism cannot be had with."""

from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError
from spillgate.engine.models.sharding import whole_size
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.stripes import stripe_of

_DECODE, _PREFILL = "--decode-context-parallel-size", "--prefill-context-parallel-size"


def check_context_parallel(config: EngineConfig, spec: ModelSpec) -> None:
    layout = config.layout
    for flag, size in (_DECODE, layout.decode_context), (_PREFILL, layout.prefill_context):
        if size > 1 and any(layer.mixer == "compressed" for layer in spec.layer_table):
            raise StartupError(
                f"{flag} does not apply to {spec.architecture}'s compressed attention; use --data-parallel-size"
            )
    if layout.prefill_context > 1 and config.hisparse_config is not None:
        raise StartupError(f"{_PREFILL} cannot be used with --hisparse-config, whose hot buffers take whole runs")
    if layout.decode_context > 1 and not spec.latent:
        _check_heads(spec, layout.decode_context)


def _check_heads(spec: ModelSpec, stripes: int) -> None:
    full = [kind.kv_heads for kind in spec.attention_kinds if not kind.window]
    if not full:
        raise StartupError(f"{_DECODE} divides only full attention's KV, and all of {spec.architecture}'s has windows")
    for kv_heads in full:
        if stripe_of(spec.mesh, kv_heads, 0).count == 1:
            whole = whole_size(kv_heads)
            raise StartupError(
                f"{_DECODE} {stripes} needs so many ranks for each KV head, and {spec.architecture} has {whole}: "
                f"--tensor-parallel-size must be a multiple of {stripes * whole}"
            )
