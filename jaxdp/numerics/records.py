"""Families of frozen dataclasses that are pytrees of their fields."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


@dataclass_transform(frozen_default=True)
class Record:
    """Makes each subclass such a dataclass."""

    def __init_subclass__(cls) -> None:
        made: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
        names = [field.name for field in dataclasses.fields(made)]
        # JAX takes two `register_dataclass` types with like fields for the same structure, so its caches can hand one
        # the program of the other.
        jax.tree_util.register_pytree_node(
            cls, lambda record: ([getattr(record, name) for name in names], None), lambda _, fields: cls(*fields)
        )

    def changed(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]
