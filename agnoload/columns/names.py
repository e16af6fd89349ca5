"""Checks on column names."""

from collections.abc import Collection, Hashable, Iterable


def require_columns(names: Iterable[Hashable], available: Collection[Hashable]) -> None:
    """Raises a KeyError that lists the columns there are, for the first name not among them."""
    for name in names:
        if name not in available:
            raise KeyError(f"There is no column {name!r}; use one of {list(available)}.")


def require_free(name: Hashable, taken: Collection[Hashable], maker: str) -> None:
    """Raises if the key that `maker` generates would replace a column."""
    if name in taken:
        raise ValueError(
            f"{maker} adds the key {name!r}, but there already is a column of that name. "
            "Rename that column, or leave it out with select()."
        )
