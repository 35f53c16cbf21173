"""How a family's attention differs from Llama's."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The options of `jaxkv.nnx.Attention` that have these names. `k_as_v` is for full layers."""

    sinks: bool = False
    gated: bool = False
    joint_qk_norm: bool = False
    v_norm: bool = False
    k_as_v: bool = False
    head_gates: bool = False
    query_growth: tuple[float, int] | None = None
