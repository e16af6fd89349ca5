"""How much of the loading a training step has to wait for."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import agnoload as al
from benchmarks.contenders import ours
from benchmarks.settings import CORES, Settings, Skipped
from benchmarks.workloads.arrays import SmallImages
from benchmarks.workloads.text import PaddedText


def _wait_a_batch(loader: al.DataLoader, step_seconds: float) -> float:
    """Sleeping stands for a step on an accelerator: it takes neither a core nor the GIL."""
    waited, asked = 0.0, time.perf_counter()
    for _ in loader:
        waited += time.perf_counter() - asked
        if step_seconds:
            time.sleep(step_seconds)
        asked = time.perf_counter()
    return waited / len(loader)


def behind_a_step(settings: Settings) -> dict[str, Any]:
    # Large batches, because a sleep cannot be as short as the loading of a small one.
    work = PaddedText(settings.scratch, settings.size(200_000), 1024)
    work.prepare()
    alone = ours.padding(work.table, work)
    # Persistent, because new threads would spend so short an epoch touching fresh memory.
    with ours.padding(work.table, work, num_workers=CORES, persistent_workers=True) as helped:
        step = min(_wait_a_batch(alone, 0) for _ in range(settings.repeats(10)))
        turns = [
            [_wait_a_batch(loader, step) for loader in (alone, helped)]
            for _ in range(settings.repeats(15))
        ]
    without, with_workers = map(statistics.median, zip(*turns, strict=True))
    return {"step_s": step, "wait_without_workers_s": without, "wait_with_workers_s": with_workers}


def _stall(
    settings: Settings, backend: Any, step: Callable[[Any], Any], finish: Callable[[Any], Any]
) -> dict[str, Any]:
    """Compares steps fed by the loader with steps on one batch that is already on the device."""
    work = SmallImages(settings.scratch, settings.size(50_000), 256)
    steps = settings.size(1000) // (16 if settings.quick else 1)

    def seconds_a_step(batches: Iterable[Any]) -> float:
        start = time.perf_counter()
        for batch in itertools.islice(batches, steps):
            result = step(batch["image"])
        finish(result)
        return (time.perf_counter() - start) / steps

    with ours.shuffled(work.arrays, work, backend=backend, drop_last=True) as loader:
        feeds = itertools.repeat(loader.peek()), iter(loader.repeat())
        _warm_up, *turns = [
            [seconds_a_step(feed) for feed in feeds] for _ in range(1 + settings.repeats(3))
        ]
    resident, fed = map(statistics.median, zip(*turns, strict=True))
    return {"step_s": resident, "stall_s": fed - resident, "stall_share": 1 - resident / fed}


_PIXELS = 32 * 32 * 3
_LAYERS = 8


def jax_stall(settings: Settings, platform: str = "gpu") -> dict[str, Any]:
    import jax

    try:
        device = jax.devices(platform)[0]
    except RuntimeError:
        raise Skipped("JAX has no GPU") from None
    weights = jax.device_put(jax.numpy.eye(_PIXELS), device)

    @jax.jit
    def step(weights: jax.Array, images: jax.Array) -> jax.Array:
        hidden = images.reshape(-1, _PIXELS) / 255
        for _ in range(_LAYERS):
            hidden = jax.numpy.tanh(hidden @ weights)
        return hidden.sum()

    found = _stall(settings, al.JaxBackend(device), lambda images: step(weights, images), float)
    return {"device": device.device_kind} | found


def torch_stall(settings: Settings, device: str = "cuda") -> dict[str, Any]:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise Skipped("PyTorch has no GPU")
    weights = torch.eye(_PIXELS, device=device)

    def step(images: torch.Tensor) -> torch.Tensor:
        hidden = images.reshape(-1, _PIXELS) / 255
        for _ in range(_LAYERS):
            hidden = torch.tanh(hidden @ weights)
        return hidden.sum()

    name = torch.cuda.get_device_name() if device == "cuda" else device
    return {"device": name} | _stall(settings, al.TorchBackend(device), step, float)
