"""The model that both loaders train: word embeddings, a hidden layer a word, and a mean."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

_WIDTH = 64
_OPTIMISER = optax.adam(5e-3)

Tree = dict[str, Any]


def _logits(weights: Tree, batch: Tree) -> jax.Array:
    words = weights["embedding"][batch["ids"]]
    words += jax.nn.relu(words @ weights["hidden"])
    mask = batch["ids_mask"][..., None]
    return (words * mask).sum(1) / jnp.maximum(mask.sum(1), 1) @ weights["output"]


def _loss(weights: Tree, batch: Tree) -> jax.Array:
    logits = _logits(weights, batch)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return losses.mean(where=batch["valid"])


class Classifier:
    def __init__(self, words: int, classes: int, seed: int) -> None:
        shapes = {
            "embedding": (words, _WIDTH),
            "hidden": (_WIDTH, _WIDTH),
            "output": (_WIDTH, classes),
        }
        keys = jax.random.split(jax.random.key(seed), len(shapes))
        self._weights = {
            name: 0.1 * jax.random.normal(key, shape)
            for key, (name, shape) in zip(keys, shapes.items(), strict=True)
        }
        self._moments = jax.block_until_ready(_OPTIMISER.init(self._weights))
        self._step = jax.jit(self._trace_step, donate_argnums=(0, 1))
        self._score = jax.jit(self._trace_score)
        self.compilations = 0

    def learn(self, batch: Tree) -> None:
        self._weights, self._moments = self._step(self._weights, self._moments, batch)

    def count_right(self, batch: Tree) -> int:
        return int(self._score(self._weights, batch))

    def _trace_step(self, weights: Tree, moments: Any, batch: Tree) -> tuple[Tree, Any]:
        self.compilations += 1
        updates, moments = _OPTIMISER.update(jax.grad(_loss)(weights, batch), moments)
        return optax.apply_updates(weights, updates), moments

    def _trace_score(self, weights: Tree, batch: Tree) -> jax.Array:
        self.compilations += 1
        return ((_logits(weights, batch).argmax(-1) == batch["label"]) & batch["valid"]).sum()
