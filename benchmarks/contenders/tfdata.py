"""tf.data: batches row numbers and gathers once a batch, which beats slicing row by row."""

from collections.abc import Callable

import tensorflow as tf

from benchmarks.contenders import Epochs
from benchmarks.workloads import text
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.base import Workload

Tensors = dict[str, tf.Tensor]


def _shuffled_rows(work: Workload) -> tf.data.Dataset:
    """Batches of row numbers, from one permutation an epoch rather than a shuffle buffer."""

    def epoch(_: tf.Tensor) -> tf.data.Dataset:
        order = tf.random.shuffle(tf.range(work.rows))
        starts = tf.data.Dataset.range(0, work.rows, work.batch_size, output_type=tf.int32)
        return starts.map(lambda start: order[start : start + work.batch_size])

    return tf.data.Dataset.range(1).flat_map(epoch)


def _epochs(rows: tf.data.Dataset, gather: Callable[[tf.Tensor], Tensors]) -> Epochs:
    batches = rows.map(gather, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return lambda _: batches.as_numpy_iterator()


def arrays(work: Arrays) -> Epochs:
    columns = {key: tf.constant(array) for key, array in work.arrays.items()}
    return _epochs(
        _shuffled_rows(work),
        lambda rows: {key: tf.gather(column, rows) for key, column in columns.items()},
    )


def _padder(work: text.PaddedText, widths: tuple[int, ...]) -> Callable[[tf.Tensor], Tensors]:
    documents = tf.RaggedTensor.from_row_lengths(work.values, work.lengths)
    boundaries = tf.constant(widths)

    def pad(rows: tf.Tensor) -> Tensors:
        picked = tf.gather(documents, rows)
        lengths = picked.row_lengths()
        width = tf.reduce_min(boundaries[boundaries >= tf.reduce_max(lengths)])
        ids = picked.to_tensor(shape=[tf.size(rows), width])
        return {"ids": ids, "ids_mask": tf.sequence_mask(lengths, width), "label": rows}

    return pad


def padded(work: text.PaddedText) -> Epochs:
    return _epochs(_shuffled_rows(work), _padder(work, (text.WIDTH,)))


def bucketed(work: text.BucketedText) -> Epochs:
    lengths = tf.constant(work.lengths)
    rows = (
        _shuffled_rows(work)
        .unbatch()
        .bucket_by_sequence_length(
            lambda row: lengths[row],
            bucket_boundaries=[width + 1 for width in text.BOUNDARIES[:-1]],
            bucket_batch_sizes=[work.batch_size] * len(text.BOUNDARIES),
            no_padding=True,
        )
    )
    return _epochs(rows, _padder(work, text.BOUNDARIES))
