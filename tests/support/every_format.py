"""A folder with a small data set for each source that takes URLs."""

import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline import datasets
from feedline.datasets.arrays.array_files import write_idx

# The source, its path and its options.
SOURCES = {
    "Arrow": (datasets.Arrow, "t.arrow", {}),
    "Arrow stream": (datasets.Arrow, "t.arrows", {}),
    "CSV": (datasets.CSV, "t.csv", {}),
    "CSV unscanned": (datasets.CSV, "t.csv", {"scan": False}),
    "IDX": (datasets.IDX, "a-idx", {}),
    "ImageFolder": (datasets.ImageFolder, "images", {}),
    "ImageList": (datasets.ImageList, "all.lst", {}),
    "ImageRecord": (datasets.ImageRecord, "unindexed.rec", {}),
    "JSONLines": (datasets.JSONLines, "t.jsonl", {}),
    "JSONLines gzip": (datasets.JSONLines, "t.jsonl.gz", {}),
    "LibSVM": (datasets.LibSVM, "t.svm", {"num_features": 3}),
    "MDS": (datasets.MDS, "mds/plain", {}),
    "MDS gzip": (datasets.MDS, "mds/gz", {}),
    "Npy": (datasets.Npy, "a.npy", {}),
    "Parquet": (datasets.Parquet, "t.parquet", {}),
    "RecordIO": (datasets.RecordIO, "r.rec", {}),
    "TarShards": (datasets.TarShards, "{0..1}.tar", {}),
    "TextLines": (datasets.TextLines, "t.csv", {}),
    "TextLines unscanned": (datasets.TextLines, "t.csv", {"scan": False}),
    "TFRecord": (datasets.TFRecord, "sequences.tfrecord", {}),
    "TFRecord indexed": (datasets.TFRecord, "examples.tfrecord", {}),
    "Tokens": (datasets.Tokens, "megatron/sentences", {}),
    "Tokens windows": (datasets.Tokens, "megatron/whole.bin", {"length": 5, "overlap": 1}),
}


def source_at(root, name):
    source, path, options = SOURCES[name]
    return source(f"{root}/{path}", **options)


def with_every_format(folder):
    shutil.copytree(Path(__file__).parents[1] / "written", folder, dirs_exist_ok=True)
    rows = [{"n": n, "s": f"x{n}"} for n in range(30)]
    (folder / "t.csv").write_text("n,s\n" + "".join(f"{r['n']},{r['s']}\n" for r in rows))
    (folder / "t.jsonl").write_text(lines := "\n".join(map(json.dumps, rows)))
    (folder / "t.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "t.svm").write_text("1 1:0.5\n0 3:2\n")
    pq.write_table(table := pa.Table.from_pylist(rows), folder / "t.parquet", 8)
    for name, new in (("t.arrow", pa.ipc.new_file), ("t.arrows", pa.ipc.new_stream)):
        with new(str(folder / name), table.schema) as writer:
            writer.write_table(table, 8)
    np.save(folder / "a.npy", np.arange(12).reshape(4, 3))
    write_idx(folder / "a-idx", np.arange(12, dtype=np.uint8))
    with datasets.RecordIOWriter(folder / "r.rec") as writer:
        for n in range(5):
            writer.write_image(b"record" * n, n)
    shutil.copy(folder / "r.rec", folder / "unindexed.rec")
    for n in range(2):
        (folder / f"images/class{n}").mkdir(parents=True)
        (folder / f"images/class{n}/i.jpg").write_bytes(b"image%d" % n)
        with tarfile.open(folder / f"{n}.tar", "w") as tar:
            member = tarfile.TarInfo(f"{n}.bin")
            member.size = 50_000
            tar.addfile(member, io.BytesIO(bytes([n]) * member.size))
    (folder / "all.lst").write_text("0\t1\timages/class1/i.jpg\n1\t0\timages/class0/i.jpg\n")
    return folder
