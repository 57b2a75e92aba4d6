"""The devices that train one arm together, each on its share of every batch."""

import json
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

_Returned = TypeVar("_Returned")


class Replicas:
    """The replicas of a `strategy`, or the one default device if there is no strategy."""

    def __init__(self, strategy: tf.distribute.Strategy | None = None, chief: bool = True) -> None:
        self.distributed, self.chief = strategy is not None, chief
        self.strategy = strategy or tf.distribute.get_strategy()
        self.count = self.strategy.num_replicas_in_sync
        self._total = tf.function(self._sum_of_all, autograph=False)

    @classmethod
    def start(cls, mirrored: int | None) -> "Replicas":
        """Uses the workers of `TF_CONFIG`, or else `mirrored` GPUs or parts of the CPU.

        Call it before TensorFlow has run any op.
        """
        if (chief := is_chief()) is not None:
            if mirrored:
                raise ValueError("--mirrored is for one machine; drop it, or unset TF_CONFIG.")
            return cls(tf.distribute.MultiWorkerMirroredStrategy(), chief)
        if not mirrored:
            return cls()
        kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
        if kind == "CPU":
            parts = [tf.config.LogicalDeviceConfiguration()] * mirrored
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices(kind)[0], parts
            )
        if len(devices := tf.config.list_logical_devices(kind)) < mirrored:
            raise ValueError(
                f"--mirrored {mirrored} is more than the {len(devices)} GPUs; lower it."
            )
        return cls(tf.distribute.MirroredStrategy([device.name for device in devices[:mirrored]]))

    def check(self, batch: int) -> None:
        if batch % self.count:
            raise ValueError(
                f"batch = {batch} cannot be shared by {self.count} replicas; use a multiple."
            )

    def run(self, function: Callable[..., _Returned], *whole: Sequence[tf.Tensor]) -> _Returned:
        """Calls `function` on each replica's rows of `whole`. All calls must return the same."""
        if not self.distributed:
            return function(*whole)

        def own(*given: Sequence[tf.Tensor]) -> _Returned:
            index = tf.distribute.get_replica_context().replica_id_in_sync_group

            def rows(x: tf.Tensor) -> tf.Tensor:
                size = x.shape[0] // self.count
                return tf.gather(x, tf.cast(index, tf.int32) * size + tf.range(size))

            return function(*tf.nest.map_structure(rows, given))

        results = self.strategy.run(own, whole)
        return self.strategy.experimental_local_results(results)[0]

    def summed(self, values: list[tf.Tensor]) -> list[tf.Tensor]:
        """Sums `values` over the replicas. Call it inside `run`."""
        if not self.distributed:
            return values
        return tf.distribute.get_replica_context().all_reduce("sum", values)

    def joined(self, rows: list[tf.Tensor]) -> list[tf.Tensor]:
        """Concatenates the `rows` of all replicas. Call it inside `run`."""
        if not self.distributed or not rows:
            return rows
        return tf.distribute.get_replica_context().all_gather(rows, 0)

    def any(self, flag: bool) -> bool:
        """Says whether any worker has set its flag. All workers must call this."""
        if not isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return flag
        return bool(self._total(tf.constant(float(flag))) > 0)

    def meet(self) -> None:
        """Returns when all workers have called it."""
        if self.distributed:
            self._total(tf.ones([])).numpy()

    def _sum_of_all(self, own: tf.Tensor) -> tf.Tensor:
        return self.strategy.reduce("sum", self.strategy.run(tf.identity, (own,)), None)


def is_chief() -> bool | None:
    """Says whether this process leads the cluster of `TF_CONFIG`, or None without a cluster."""
    if not (text := os.environ.get("TF_CONFIG", "").strip()) or text == "{}":
        return None
    try:
        config = json.loads(text)
        cluster, kind, index = config["cluster"], config["task"]["type"], config["task"]["index"]
        fits = cluster.keys() <= {"chief", "worker"} and cluster[kind][index] and index >= 0
    except (ValueError, LookupError, TypeError, AttributeError):
        fits = False
    if not fits:
        example = (
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        )
        raise ValueError(f"Cannot use TF_CONFIG={text}; unset it, or write such as {example}.")
    return index == 0 and kind == ("chief" if "chief" in cluster else "worker")
