"""Private. Framework adapters: the only code that imports jax or torch."""
