"""Writes the files in tests/written/ with each format's own library.

    pip install mosaicml-streaming==0.13.0
    python tests/support/write_with_peers.py mds

    pip install tensorflow-cpu~=2.22.0 tfrecord==1.14.6 pillow  # in another environment
    python tests/support/write_with_peers.py tfrecord

    pip install megatron-core==0.16.1
    python tests/support/write_with_peers.py megatron

The tests need none of them: they compare what Feedline reads with the samples here.
"""

import io
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parents[1] / "written"
MDS_COMPRESSIONS = ["zstd:7", "gz", "bz2", "br", "snappy"]
SCALARS = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
SCALARS.remove("float8")

SIMPLE_COLUMNS = {"n": "int", "text": "str", "tokens": "ndarray:uint16"}
ALL_COLUMNS = {
    "bytes": "bytes",
    "str": "str",
    "json": "json",
    "int": "int",
    **{name: name for name in SCALARS},
    "str_int": "str_int",
    "str_float": "str_float",
    "str_decimal": "str_decimal",
    "any_array": "ndarray",
    "typed_array": "ndarray:uint8",
    "fixed_array": "ndarray:float32:2,3",
    "pil": "pil",
    "png": "png",
    "jpeg": "jpeg",
    "pils": "list[pil]",
    "pngs": "list[png]",
    "jpegs": "list[jpeg]",
    "jpeg_array": "jpeg_array",
}


def simple_sample(n):
    return {"n": n, "text": "é" * (n % 4), "tokens": np.arange(n, n + 3, dtype=np.uint16)}


def image(n, mode="RGB"):
    return Image.frombytes(mode, (3, 2), bytes(range(n, n + 24)))


def sample_of_all_columns(n):
    return {
        "bytes": bytes(n),
        "str": f"línea {n}",
        "json": {"boxes": [[n, 2], [3, 4]], "note": None},
        "int": n - (1 << 62),
        **{name: np.dtype(name).type(n + 1) for name in SCALARS},
        "str_int": 10**30 + n,
        "str_float": n + 0.1,
        "str_decimal": Decimal(f"{n}.10"),
        "any_array": np.arange(6, dtype=["int8", "float16", "uint64"][n]).reshape(1, 2, 3),
        "typed_array": np.full(1 + 150 * n, n, np.uint8),
        "fixed_array": np.full((2, 3), n / 2, np.float32),
        "pil": image(n, ["RGB", "L", "I;16"][n]),
        "png": image(n),
        "jpeg": image(n),
        "pils": [image(k) for k in range(n + 1)],
        "pngs": [image(k) for k in range(n + 1)],
        "jpegs": [image(n)],
        "jpeg_array": [encoded(image(n), "JPEG")],
    }


def encoded(picture, kind):
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def example(n):
    """Each feature's values and type."""
    return {
        "n": ([n], "int"),
        "edges": ([0, -1, 127, 128, 2**63 - 1, -(2**63)], "int"),
        "tokens": ([k * k * n for k in range(20 * n)], "int"),
        "box": ([n / 4, -1.5], "float"),
        "words": ([b"w%d" % n, b""], "byte"),
    }


def steps(n):
    return {
        "frames": ([[k, k + 0.5] for k in range(n + 1)], "float"),
        "tags": ([[b"a"], [b"b", b"c"]], "byte"),
    }


def sequences_of_document(n):
    """The fourth has none, and the fifth one that is empty."""
    lengths = [[3], [1, 4], [7], [], [0], [2, 2, 5], [1], [9]][n]
    return [[1000 * n + 100 * k + t for t in range(length)] for k, length in enumerate(lengths)]


def write_megatron():
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def write(name, dtype, fill, **options):
        builder = IndexedDatasetBuilder(str(FOLDER / f"megatron/{name}.bin"), dtype, **options)
        fill(builder)
        builder.finalize(str(FOLDER / f"megatron/{name}.idx"))

    def by_sequence(builder, close=True):
        for n in range(8):
            for mode, sequence in enumerate(sequences_of_document(n)):
                builder.add_item(torch.tensor(sequence), mode)
            if close:
                builder.end_document()

    def whole(builder):
        for n in range(8):
            tokens = [token for sequence in sequences_of_document(n) for token in sequence]
            builder.add_document(tokens, [len(tokens)])

    def merged(builder):
        for name in ("sentences", "whole"):
            builder.add_index(str(FOLDER / "megatron" / name))

    (FOLDER / "megatron").mkdir(exist_ok=True)
    write("sentences", np.uint16, by_sequence)
    write("whole", np.uint16, whole)
    write("merged", np.uint16, merged)
    write("multimodal", np.int32, by_sequence, multimodal=True)
    write("unclosed", np.int64, lambda builder: by_sequence(builder, close=False))


def write_mds():
    from streaming import MDSWriter
    from streaming.base.util import merge_index

    def write(name, columns, samples, **options):
        with MDSWriter(out=str(FOLDER / "mds" / name), columns=columns, **options) as writer:
            for sample in samples:
                writer.write(sample)

    shutil.rmtree(FOLDER / "mds", ignore_errors=True)
    write("all", ALL_COLUMNS, map(sample_of_all_columns, range(3)))
    write("pickle", {"n": "int", "object": "pkl"}, [{"n": 1, "object": {1, 2}}])
    for compression in [None, *MDS_COMPRESSIONS]:
        name, samples = (compression or "plain").partition(":")[0], map(simple_sample, range(24))
        write(name, SIMPLE_COLUMNS, samples, compression=compression, size_limit=600)
    for part in range(2):
        write(f"merged/{part}", SIMPLE_COLUMNS, map(simple_sample, range(2 * part, 2 * part + 2)))
    parts = [str(FOLDER / f"mds/merged/{part}/index.json") for part in range(2)]
    merge_index(parts, str(FOLDER / "mds/merged"))


def write_tfrecord():
    import tensorflow as tf

    def feature(values, kind):
        name = {"int": "int64_list", "float": "float_list", "byte": "bytes_list"}[kind]
        return tf.train.Feature(**{name: {"value": values}})

    def features(named):
        return tf.train.Features(feature={name: feature(*each) for name, each in named.items()})

    def sequence(n):
        lists = {
            name: tf.train.FeatureList(feature=[feature(step, kind) for step in items])
            for name, (items, kind) in steps(n).items()
        }
        context = features({"n": ([n], "int")})
        return tf.train.SequenceExample(context=context, feature_lists={"feature_list": lists})

    def write(name, messages, compression=""):
        with tf.io.TFRecordWriter(str(FOLDER / f"{name}.tfrecord"), compression) as writer:
            for message in messages:
                writer.write(message.SerializeToString(deterministic=True))

    examples = [tf.train.Example(features=features(example(n))) for n in range(8)]
    write("examples", examples)
    write("gzip", examples, "GZIP")
    write("zlib", examples, "ZLIB")
    write("sequences", map(sequence, range(8)))
    # It can't be imported beside TensorFlow.
    command = [sys.executable, "-m", "tfrecord.tools.tfrecord2idx"]
    subprocess.check_call([*command, FOLDER / "examples.tfrecord", FOLDER / "examples.index"])


if __name__ == "__main__":
    {"mds": write_mds, "megatron": write_megatron, "tfrecord": write_tfrecord}[sys.argv[1]]()
