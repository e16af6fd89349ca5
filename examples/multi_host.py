"""Trains on two hosts, checkpoints mid-epoch with Orbax, and goes on from there on one host.

The hosts are `jax.distributed` CPU processes on loopback. Each loads only the rows that its devices
need, and the global batches, so the losses too, are the same on any number of hosts.

    python examples/multi_host.py                # two hosts, then one
    python examples/multi_host.py --hosts 1 2    # the same losses
"""

import argparse
import multiprocessing
import socket
import tempfile
from itertools import islice
from multiprocessing.connection import wait

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import agnoload as al

FEATURES = 8


def make_loader(mesh: Mesh) -> al.DataLoader:
    x = np.random.default_rng(0).normal(size=(1000, FEATURES))
    return al.DataLoader(
        {"x": x, "y": x @ np.arange(FEATURES)},
        batch_size=64,  # Over all hosts.
        shuffle=True,
        seed=0,
        pad_last=True,
        backend=al.JaxBackend(sharding=NamedSharding(mesh, PartitionSpec("data"))),
    )


@jax.jit
def train_step(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    def mean_loss(weights: jax.Array) -> jax.Array:
        return ((batch["x"] @ weights - batch["y"]) ** 2).mean(where=batch["valid"])

    loss, grads = jax.value_and_grad(mean_loss)(weights)
    return weights - 0.05 * grads, loss


def train(folder: str, steps: int) -> None:
    """What every host runs: restores the newest checkpoint, if any, trains, and saves another."""
    mesh = Mesh(jax.devices(), "data")
    loader = make_loader(mesh)
    weights = jax.device_put(np.zeros(FEATURES), NamedSharding(mesh, PartitionSpec()))

    with ocp.CheckpointManager(folder) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            wanted = ocp.args.Composite(
                model=ocp.args.StandardRestore({"weights": weights}), loader=ocp.args.JsonRestore()
            )
            restored = checkpoints.restore(done, args=wanted)
            weights = restored["model"]["weights"]
            loader.load_state_dict(restored["loader"])

        for step, batch in enumerate(islice(loader.repeat(), steps), done + 1):
            weights, loss = jax.block_until_ready(train_step(weights, batch))
            if jax.process_index() == 0:
                print(f"step {step}, hosts {jax.process_count()}: loss {loss:.4f}", flush=True)

        state = ocp.args.Composite(
            model=ocp.args.StandardSave({"weights": weights}),
            loader=ocp.args.JsonSave(loader.state_dict()),  # Equal on all hosts.
        )
        checkpoints.save(done + steps, args=state)


def run_host(address: str, count: int, index: int, folder: str, steps: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        count,
        index,
        # Without these two, JAX listens on every interface and probes for cloud clusters.
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    train(folder, steps)
    jax.distributed.shutdown()


def launch(count: int, folder: str, steps: int) -> None:
    """Stands in for a cluster's scheduler."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    spawn, running = multiprocessing.get_context("spawn"), {}
    try:
        for index in range(count):
            host = spawn.Process(target=run_host, args=(address, count, index, folder, steps))
            host.start()
            running[host.sentinel] = host
        while running:
            host = running.pop(wait(list(running))[0])
            host.join()
            if host.exitcode:
                raise SystemExit(f"A host failed with exit code {host.exitcode}.")
    finally:
        for host in running.values():
            host.kill()  # It would wait minutes for the one that failed.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 1], help="in each run")
    parser.add_argument("--steps", type=int, default=10, help="in each run; an epoch has 16")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        for count in args.hosts:
            launch(count, folder, args.steps)


if __name__ == "__main__":
    main()
