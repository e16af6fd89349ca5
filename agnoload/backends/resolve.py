"""From a `backend` argument to a backend."""

from typing import Any

from agnoload.backends.base import Backend, BuiltinBackend, NumpyBackend, UserBackend
from agnoload.backends.to_jax import JaxBackend
from agnoload.backends.to_torch import TorchBackend

_BY_NAME: dict[str, type[BuiltinBackend]] = {
    "numpy": NumpyBackend,
    "jax": JaxBackend,
    "torch": TorchBackend,
}


def resolve_backend(backend: Any) -> BuiltinBackend:
    if isinstance(backend, str):
        if backend not in _BY_NAME:
            raise ValueError(f"backend must be one of {list(_BY_NAME)}, not {backend!r}.")
        return _BY_NAME[backend]()
    if isinstance(backend, type) or not isinstance(backend, Backend):
        raise TypeError(
            f"backend must be one of {list(_BY_NAME)} or an object with a convert(array) method, "
            f"not {backend!r}."
        )
    # A subclass may have its own `convert`, which the fast paths would skip.
    is_builtin = type(backend).convert in [kind.convert for kind in _BY_NAME.values()]
    return backend if is_builtin else UserBackend(backend)  # type: ignore[return-value]
