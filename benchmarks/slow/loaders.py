"""Each library's loader for the photographs, on a slow mount and in a slow store."""

import os
import runpy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import feedline_loader, shared_tensor, torch_loader
from benchmarks.opencv_photos import OpenCVPhotos
from benchmarks.peers.epochs import Epochs, index_batches
from benchmarks.peers.sharded_photos import import_litdata
from benchmarks.peers.spdl import open_overlapped
from benchmarks.photo_recipe import cropped_photos, normalized
from benchmarks.slow.object_server import BUCKET
from benchmarks.slow.reads import IN_FLIGHT
from benchmarks.workload import WORKERS, OpenLoader, Setup
from benchmarks.workloads.photos import BATCH_SIZE
from feedline import datasets

Opener = Callable[[Setup], OpenLoader]


def on_mount(seconds: float, opener: Opener, setup: Setup) -> OpenLoader:
    """Delays each opening of a photograph, in this process and in all that it starts."""
    hook = Path(__file__).parent / "mount" / "sitecustomize.py"
    paths = filter(None, [str(hook.parent), os.environ.get("PYTHONPATH")])
    os.environ.update(
        PYTHONPATH=os.pathsep.join(paths),
        SLOW_MOUNT_FOLDER=f"{setup.photo_folder}/",
        SLOW_MOUNT_SECONDS=str(seconds),
    )
    runpy.run_path(str(hook))
    return opener(setup)


def in_store(server: str, scheme: str, opener: Any, setup: Setup) -> OpenLoader:
    """Leaves S3's clients no real credentials, and nothing to contact but the server."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=server,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )
    return opener(f"s3://{BUCKET}" if scheme == "s3" else f"{server}/{BUCKET}", setup)


def _keys_and_labels(setup: Setup) -> tuple[list[str], list[int]]:
    paths, labels = zip(*OpenCVPhotos(setup).files, strict=True)
    return [os.path.relpath(path, setup.photo_folder) for path in paths], list(labels)


def _spdl(read: Callable[[int], Any], setup: Setup) -> OpenLoader:
    photos = OpenCVPhotos(setup)
    return open_overlapped(read, photos.collate, len(photos), BATCH_SIZE, IN_FLIGHT, setup)


def spdl_files(setup: Setup) -> OpenLoader:
    files = OpenCVPhotos(setup).files
    return _spdl(lambda index: (Path(files[index][0]).read_bytes(), files[index][1]), setup)


def feedline_objects(root: str, setup: Setup) -> OpenLoader:
    source = datasets.ImageList(*_keys_and_labels(setup), root=root)
    return feedline_loader(normalized(cropped_photos(setup, source=source)), BATCH_SIZE)


def spdl_objects(root: str, setup: Setup) -> OpenLoader:
    from obstore.store import from_url

    keys, labels = _keys_and_labels(setup)
    store = from_url(root, client_options={"allow_http": True})

    async def read(index: int) -> tuple[Any, int]:
        return await (await store.get_async(keys[index])).bytes_async(), labels[index]

    return _spdl(read, setup)


@contextmanager
def litdata_objects(root: str, setup: Setup) -> Iterator[Epochs]:
    litdata, photos = import_litdata(), OpenCVPhotos(setup)
    # It has no argument for an endpoint without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    keys, labels = _keys_and_labels(setup)

    class Listed(litdata.raw.indexer.FileIndexer):
        def build_or_load_index(self, *_: Any) -> list[Any]:
            sizes = ((key, (setup.photo_folder / key).stat().st_size) for key in keys)
            return [litdata.raw.indexer.FileMetadata(f"{root}/{key}", size) for key, size in sizes]

    class Labelled(litdata.StreamingRawDataset):
        def __getitems__(self, batch: list[int]) -> list[tuple[bytes, int]]:
            return list(zip(super().__getitems__(batch), (labels[i] for i in batch), strict=True))

    batches = index_batches(len(keys), BATCH_SIZE, setup.shuffle)
    options = {
        "batch_sampler": (each.tolist() for each in batches),
        "collate_fn": partial(photos.collate, empty=shared_tensor),
    }
    with tempfile.TemporaryDirectory(prefix="feedline-peers-") as folder:
        samples = Labelled(root, folder, Listed(), max_concurrent_downloads=BATCH_SIZE)
        # A worker waits for a batch's objects before it decodes them, so each core needs two.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        with torch_loader(samples, 2 * WORKERS, **options) as loader:
            yield Epochs(partial(iter, loader), len(keys), BATCH_SIZE)
