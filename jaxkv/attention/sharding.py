"""Runs work on each device's share of the heads. Heads never meet, so nothing is communicated."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.config import CacheConfig

if TYPE_CHECKING:
    from jaxkv.attention.pages import Pages

Tree = TypeVar("Tree")
HeadAxes = Sequence[int | None]  # For each of some pytrees, the axis of its heads, if it has one.


def shards(mesh: Mesh | None, head_axis: str | None) -> int:
    """The number of ways that the heads are split."""
    return 1 if mesh is None or head_axis is None else mesh.shape[head_axis]


def split_at(axis: int | None, head_axis: str | None) -> PartitionSpec:
    """Splits `axis` of an array along `head_axis` of the mesh. Replicates if either is None."""
    whole = axis is None or head_axis is None
    return PartitionSpec() if whole else PartitionSpec(*[None] * (axis or 0), head_axis)


def check_mesh(config: CacheConfig, mesh: Mesh | None, head_axis: str | None) -> None:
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
    for index, spec in enumerate(config.layers):
        if spec.num_kv_heads % ways:
            raise ValueError(
                f"num_kv_heads must be a multiple of the {ways} devices along the mesh axis "
                f"{head_axis!r}, got {spec.num_kv_heads} in layer {index}. Use fewer devices along "
                f"that axis, or head_axis=None to give every device the whole pool"
            )


def on_each_shard(
    work: Callable[..., tuple[Any, ...]], pages: "Pages", inputs: HeadAxes, outputs: HeadAxes
) -> Callable[..., tuple[Any, ...]]:
    """`work`, made to see one device's heads of its arguments and results."""
    mesh = pages.mesh
    if mesh is None:
        return work
    in_specs = tuple(split_at(axis, pages.head_axis) for axis in inputs)
    out_specs = tuple(split_at(axis, pages.head_axis) for axis in outputs)

    def placed(tree: Any, spec: PartitionSpec) -> Any:
        # Along explicit axes, `shard_map` moves nothing by itself.
        return jax.reshard(tree, NamedSharding(mesh, spec)) if mesh.explicit_axes else tree

    mapped = jax.shard_map(work, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return lambda *arguments: mapped(*map(placed, arguments, in_specs))


def varying_like(tree: Tree, others: Any) -> Tree:
    """`tree`, typed to vary as `others` do. Inside a caller's `shard_map`, a loop's start must."""
    axes = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(others)))

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(axes - jax.typeof(x).mat.varying)
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)
