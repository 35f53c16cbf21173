"""Lowers a program for a TPU without libtpu. Pallas checks a kernel, but nothing compiles it."""

import dataclasses

import jax
from jax.sharding import AbstractDevice, AbstractMesh


def lowered_for_tpu(kind, jitted, *arguments, mesh=None):
    """The program's text. `kind` is JAX's name for the chip, such as "TPU v6 lite"."""
    known = {"device_kind": kind, "num_cores": 1, "platform": "tpu"}  # JAX 0.10 has no platform.
    chip = AbstractDevice(*(known[field.name] for field in dataclasses.fields(AbstractDevice)))
    axes = ((), ()) if mesh is None else (mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
    with jax.sharding.use_abstract_mesh(AbstractMesh(*axes, abstract_device=chip)):
        return jitted.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
