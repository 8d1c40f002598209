"""The files that the pinned pipes read. Add files, but change none."""

import gzip
import io
import json
import random
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from feedline import datasets


def noise(seed, size):
    """`random()` is the one method whose sequence Python promises to keep."""
    generator = random.Random(seed)
    return bytes(int(256 * generator.random()) for _ in range(size))


def write(folder):
    write_arrays(folder)
    write_images(folder)
    shutil.copytree(Path(__file__).parents[1] / "written", folder / "written")
    for part in range(6):
        write_part(folder, part, range(100 * part, 100 * part + 12 + 3 * part))
    (folder / "wide.txt").write_text("".join(f"línea {n}\n" for n in range(90)), "utf-16")
    (folder / "plain.csv").write_text("".join(f"{n},{n / 4}\n" for n in range(90)))
    # Text is cut into blocks of 1 MiB.
    (folder / "long.csv").write_text(
        "n,filler\n" + "".join(f"{n},{'x' * 24000}\n" for n in range(96))
    )


def write_arrays(folder):
    images = struct.pack(">4I", 0x803, 70, 28, 28) + noise(0, 70 * 28 * 28)
    labels = struct.pack(">2I", 0x801, 70) + bytes(n % 10 for n in range(70))
    (folder / "train-images-idx3-ubyte").write_bytes(images)
    (folder / "train-labels-idx1-ubyte").write_bytes(labels)
    np.save(folder / "rows.npy", np.frombuffer(noise(1, 360), "<i2").reshape(90, 2))


def write_images(folder):
    """Only the records are decoded, so only they hold real images, in a lossless format."""
    listing = []
    for n in range(70):
        name = f"images/class-{n % 3}/{n:02}.png"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(noise(n, 9))
        listing.append(f"{n}\t{n % 4}\t{name}\n")
    shutil.copytree(folder / "images", folder / "more-images")
    (folder / "more-images/class-1/70.jfif").write_bytes(noise(70, 9))
    (folder / "images.lst").write_text("".join(listing))
    with datasets.RecordIOWriter(folder / "png.rec") as writer:
        for n in range(40):
            Image.frombytes("RGB", (6, 6), noise(n, 108)).save(encoded := io.BytesIO(), "PNG")
            writer.write_image(encoded.getvalue(), label=n % 3)


def write_part(folder, part, numbers):
    rows = [
        {"n": n, "x": n / 4, "word": f"w{n}", "ids": list(noise(n, 1 + n % 3))} for n in numbers
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / f"part-{part}.parquet", row_group_size=11)
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_file(str(folder / f"part-{part}.arrow"), table.schema) as writer:
        writer.write_table(table, 11)
    np.frombuffer(noise(part, 130 + 14 * part), "<u2").tofile(folder / f"part-{part}.tokens")

    sparse = [f"{n % 3} {1 + n % 5}:{n / 4} 6:1" for n in numbers]
    texts = {
        f"part-{part}.csv": ["n,x,word", *(f"{n},{n / 4},w{n}" for n in numbers)],
        f"part-{part}.jsonl": map(json.dumps, rows),
        f"part-{part}.txt": (f"línea {n}" if n % 9 else "" for n in numbers),
        f"part-{part}.svm": sparse,
        f"bad-{part}.svm": [*sparse[:5], "1 not:numbers", *sparse[5:]],
    }
    contents = {name: "\n".join([*lines, ""]).encode() for name, lines in texts.items()}

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for n in numbers:
            for extension, content in {"cls": b"%d" % (n % 3), "bin": noise(n, 7)}.items():
                member = tarfile.TarInfo(f"{n:03}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    contents[f"part-{part}.tar"] = archive.getvalue()

    for name, content in contents.items():
        (folder / name).write_bytes(content)
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))

    with datasets.RecordIOWriter(folder / f"bytes-{part}.rec") as writer:
        for n in numbers:
            writer.write_image(noise(n, 5 + n % 4), label=n % 3)
