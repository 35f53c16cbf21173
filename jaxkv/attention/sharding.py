"""Runs work on each device's share of the heads. Heads never meet, so nothing is communicated."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.config import LayerSpec


def shards(mesh: Mesh | None, head_axis: str | None) -> int:
    """The number of ways that the heads are split."""
    return 1 if mesh is None or head_axis is None else mesh.shape[head_axis]


def split_at(axis: int | None, head_axis: str | None) -> PartitionSpec:
    """Splits `axis` of an array along `head_axis` of the mesh. Replicates if either is None."""
    whole = axis is None or head_axis is None
    return PartitionSpec() if whole else PartitionSpec(*[None] * (axis or 0), head_axis)


def check_mesh(layers: Sequence[LayerSpec], mesh: Mesh | None, head_axis: str | None) -> None:
    """Raises unless every layer's KV heads can be shared out evenly."""
    if mesh is None:
        return
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}")
    if head_axis is not None and head_axis not in mesh.axis_names:
        raise ValueError(
            f"head_axis must be one of the mesh's axes {mesh.axis_names}, or None to give every "
            f"device the whole pool, got {head_axis!r}"
        )
    ways = shards(mesh, head_axis)
    for index, spec in enumerate(layers):
        if spec.num_kv_heads % ways:
            raise ValueError(
                f"num_kv_heads must be a multiple of the {ways} devices along the mesh axis "
                f"{head_axis!r}, got {spec.num_kv_heads} in layer {index}. Use fewer devices along "
                f"that axis, or head_axis=None to give every device the whole pool"
            )


def on_each_shard(
    work: Callable[..., Any], mesh: Mesh | None, head_axis: str | None, inputs: Any, outputs: Any
) -> Callable[..., Any]:
    """`work`, made to see one device's heads.

    As in `vmap`, `inputs` and `outputs` give the axis of the heads in each argument and result,
    or None where there are none.
    """
    if mesh is None:
        return work
    in_specs, out_specs = jax.tree.map(
        lambda axis: split_at(axis, head_axis), (inputs, outputs), is_leaf=lambda x: x is None
    )
    # Inside a caller's `shard_map`, over replicas say, only the other axes are left to map.
    outer = jax.sharding.get_abstract_mesh()
    over = outer if outer.manual_axes else mesh
    names = set(over.axis_names) - set(over.manual_axes)
    mapped = jax.shard_map(
        work, mesh=over, in_specs=in_specs, out_specs=out_specs, axis_names=names, check_vma=False
    )
    if not over.explicit_axes:
        return mapped

    def placed(spec: PartitionSpec, tree: Any) -> Any:
        return jax.reshard(tree, NamedSharding(over, spec))

    # Along explicit axes, `shard_map` moves nothing by itself.
    return lambda *arguments: mapped(*jax.tree.map(placed, in_specs, arguments))
