"""Letting `jax.export` serialise functions that take or return the package's pytrees."""

import pickle
from typing import TypeVar

import jax

Class = TypeVar("Class", bound=type)


def exportable(cls: Class) -> Class:
    """Registers a named tuple, or a class that is already a pytree."""
    name = f"jaxdp.{cls.__name__}"
    if issubclass(cls, tuple):
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            cls, serialized_name=name, serialize_auxdata=pickle.dumps, deserialize_auxdata=pickle.loads
        )
    return cls
