"""Which contenders meet on which workloads."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.race import Race
from benchmarks.runner import LIMIT, OURS, Contender
from benchmarks.settings import CORES
from benchmarks.workloads import arrays, samples, text

_WITHOUT_NUMBA = {"name": "agnoload/no-numba", "variables": {"AGNOLOAD_KERNELS": "numpy"}}
_OUR_TEXT = Contender("agnoload", "ours:padded", "table")
_OUR_ARRAYS = Contender("agnoload", "ours:arrays", "arrays")
_HAND = Contender("by-hand", "plain:by_hand", "samples")
_COPY = Contender("limit/copy", "plain:copy", "rows")
_PYTORCH = Contender("pytorch/tuned", "pytorch:tuned", "samples")
_GRAIN = Contender("grain/threads-off", "pygrain:threads_off", "samples")
_GRAIN_DEFAULTS = Contender("grain/defaults", "pygrain:defaults", "samples")
_HUGGING_FACE = Contender("huggingface", "huggingface:in_memory", "table")
_TF_TEXT = Contender("tf.data", "tfdata:padded", "table")
_TF_ARRAYS = Contender("tf.data", "tfdata:arrays", "arrays")
_SPDL = Contender("spdl", "spdl_pipeline:pipeline", "samples")
_JAX_DATALOADER = Contender("jax-dataloader", "jaxdataloader:arrays", "arrays")
_RAY = Contender("ray", "raydata:in_memory", "table")
_FAST_PEERS = [_PYTORCH, _HAND]
_OTHER_PEERS = [_GRAIN, _GRAIN_DEFAULTS, _HUGGING_FACE, _SPDL, _RAY]


def _our_workers(contender: Contender, kind: str) -> Contender:
    options = {"num_workers": CORES, "worker_type": kind}
    return replace(contender, name=f"agnoload/{kind}-workers", options=options)


def _python_contenders(kinds: Sequence[str], counts: Sequence[int]) -> list[Contender]:
    ours = Contender("agnoload", "ours:samples", "samples")
    pytorch = [
        Contender(f"pytorch/{count}-workers", "pytorch:samples", "samples", {"workers": count})
        for count in counts
    ]
    return [ours, *(_our_workers(ours, kind) for kind in kinds), *pytorch]


_TEXT = Race(
    "text",
    "Padded text",
    text.PaddedText,
    rows=200_000,
    batch_size=64,
    turns=17,
    contenders=[
        _OUR_TEXT,
        replace(_OUR_TEXT, **_WITHOUT_NUMBA),
        _our_workers(_OUR_TEXT, "thread"),
        *_FAST_PEERS,
        replace(_PYTORCH, name="pytorch/tuned-workers", options={"workers": CORES}),
        Contender("pytorch/recipe", "pytorch:padded_sequences", "samples"),
        _TF_TEXT,
        *_OTHER_PEERS,
        _COPY,
    ],
)
_DENSE = Race(
    "dense",
    "Dense rows",
    arrays.DenseRows,
    rows=1_000_000,
    batch_size=256,
    turns=17,
    contenders=[
        _OUR_ARRAYS,
        replace(_OUR_ARRAYS, **_WITHOUT_NUMBA),
        _our_workers(_OUR_ARRAYS, "thread"),
        *_FAST_PEERS,
        Contender("pytorch/recipe", "pytorch:tensor_dataset", "arrays"),
        _TF_ARRAYS,
        _JAX_DATALOADER,
        *_OTHER_PEERS,
        _COPY,
    ],
)
_PARQUET = Race(
    "parquet",
    "Streamed Parquet",
    text.StreamedText,
    rows=200_000,
    batch_size=64,
    turns=5,
    whole_epochs=True,
    contenders=[
        Contender("agnoload", "ours:from_files", "lengths", {"stream": True}),
        Contender("huggingface", "huggingface:streamed", "lengths"),
        Contender("ray", "raydata:streamed", "lengths"),
        Contender("limit/decode", "plain:decode", "lengths"),
    ],
)


def _to_jax(race: Race, *others: Contender) -> Race:
    contenders = [race.contenders[0], *_FAST_PEERS, *others]
    title = f"{race.title} to JAX"
    return replace(race, name=f"{race.name}-jax", title=title, contenders=contenders, backend="jax")


def _variant(race: Race, name: str, title: str, others: Sequence[Contender], **sizes: int) -> Race:
    names = {"name": f"{race.name}-{name}", "title": f"{race.title}, {title}"}
    return replace(race, contenders=[race.contenders[0], *others], turns=9, **names, **sizes)


_ARRAY_CONTENDERS = [_OUR_ARRAYS, *_FAST_PEERS, _TF_ARRAYS, _JAX_DATALOADER, _HUGGING_FACE, _COPY]
_WORKER_COUNTS = (0, CORES, 2 * CORES)

_MAIN = [
    _TEXT,
    _to_jax(_TEXT, _TF_TEXT, _SPDL),
    _DENSE,
    _to_jax(_DENSE, _TF_ARRAYS, _JAX_DATALOADER),
    Race("columns", "100 scalar columns", arrays.ScalarColumns, 200_000, 256, _ARRAY_CONTENDERS),
    Race("images", "32x32 uint8 images", arrays.SmallImages, 50_000, 128, _ARRAY_CONTENDERS),
    Race(
        "buckets",
        "Text in 4 buckets",
        text.BucketedText,
        rows=200_000,
        batch_size=64,
        contenders=[
            Contender("agnoload", "ours:bucketed", "table"),
            *_FAST_PEERS,
            Contender("tf.data", "tfdata:bucketed", "table"),
        ],
    ),
    Race(
        "packing",
        "Text packed to 2,048",
        text.PackedText,
        rows=200_000,
        batch_size=16,
        contenders=[
            Contender("agnoload", "ours:packed", "table"),
            Contender("grain/first-fit", "pygrain:first_fit", "samples"),
        ],
    ),
    Race(
        "samples",
        "Python samples",
        samples.PythonSamples,
        rows=100_000,
        batch_size=256,
        turns=17,
        contenders=[*_python_contenders(["process"], (0, CORES)), _GRAIN, _SPDL, _HAND],
    ),
    Race(
        "jpeg",
        "JPEG decode and crop",
        samples.JpegSamples,
        rows=1536,
        batch_size=32,
        whole_epochs=True,
        contenders=[
            *_python_contenders(["thread", "process"], _WORKER_COUNTS),
            _GRAIN_DEFAULTS,
            replace(_SPDL, options={"threads": CORES}),
        ],
    ),
    Race(
        "gil",
        "Pure-Python transform",
        samples.GilSamples,
        rows=3072,
        batch_size=32,
        whole_epochs=True,
        contenders=_python_contenders(["process"], _WORKER_COUNTS),
    ),
    Race(
        "mapped",
        "Mapped Arrow IPC",
        text.MappedText,
        rows=200_000,
        batch_size=64,
        turns=17,
        contenders=[
            Contender("agnoload", "ours:from_files", "lengths", {"stream": False}),
            Contender("huggingface", "huggingface:mapped", "lengths"),
            replace(_OUR_TEXT, name="limit/in-memory"),
        ],
    ),
    _PARQUET,
]
_SWEEPS = [
    _variant(race, f"batch-{size}", f"batch {size:,}", [_HAND, _COPY], batch_size=size)
    for race, sizes in [(_TEXT, (8, 512, 4096)), (_DENSE, (8, 64, 4096))]
    for size in sizes
]
_TENFOLD = [
    _variant(race, "10x", "10x the rows", others, rows=10 * race.rows)
    for race, others in [(_TEXT, [_HAND, _COPY]), (_DENSE, [_HAND, _COPY]), (_PARQUET, [])]
]
RACES = {race.name: race for race in [*_MAIN, *_SWEEPS, *_TENFOLD]}
LIBRARIES = sorted({each.library for race in RACES.values() for each in race.contenders})
# The races that have a peer in them.
CONTESTED = [
    name
    for name, race in RACES.items()
    if any(each.library not in (OURS, LIMIT) for each in race.contenders)
]
