"""Streamed sources on an S3-compatible server: mixing, losses, requests and the disk cache."""

import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from remote_stores import serving_s3

import feedline as fl
from feedline import datasets

pytestmark = pytest.mark.slow

SHARDS, SAMPLES = 8, 20
KEYS = [f"{shard}-{n:02}" for shard in range(SHARDS) for n in range(SAMPLES)]


@pytest.fixture
def s3():
    with serving_s3() as store:
        yield store.empty()


@pytest.fixture
def tars(s3):
    for shard in range(SHARDS):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
            for key in KEYS[shard * SAMPLES :][:SAMPLES]:
                tar.addfile(tarfile.TarInfo(f"{key}.bin"))
        s3.write(f"{shard}.tar", data.getvalue())
    return datasets.TarShards(f"{s3.url}/*.tar")


def keys_of(samples):
    return [sample["__key__"] for sample in samples]


@pytest.mark.parametrize(("open_blocks", "spanned"), [(None, 4), (SHARDS, SHARDS)])
def test_open_blocks_says_how_many_tars_a_batch_spans(tars, open_blocks, spanned):
    keys = keys_of(tars.shuffle(open_blocks=open_blocks))
    assert len({key[0] for key in keys[:64]}) == spanned
    assert sorted(keys) == KEYS


def test_tars_are_one_operation_that_a_later_shuffle_reaches(tars, capsys):
    tars.batch(2).explain()
    assert capsys.readouterr().out.splitlines()[0].endswith("  TarShards(8 blocks)")
    assert keys_of(tars.map(dict).shuffle()) == keys_of(tars.shuffle())


@pytest.mark.parametrize(("status", "workers"), [(403, 2), (404, 0), (503, 0)])
def test_an_unreachable_tar_ends_no_other(s3, tars, monkeypatch, status, workers):
    monkeypatch.setattr("feedline.storage.urls._RETRY_PAUSES", (0, 0, 0, 0))
    s3.before = lambda _, path: status if path.endswith("/3.tar") else None
    with fl.Loader(tars.shuffle(50), workers=workers, on_error="skip") as loader:
        assert sorted(keys_of(loader)) == [key for key in KEYS if key[0] != "3"]
        assert ["3.tar" in error.message for error in loader.errors] == [True]


@pytest.mark.filterwarnings("ignore:Each of the 2 ranks runs this pipe")
def test_ranks_and_their_workers_download_each_tar_once(s3, tars, tmp_path):
    options = {"workers": 2, "world_size": 2, "cache_dir": tmp_path}
    s3.requests.clear()
    with (
        fl.Loader(tars.shuffle().batch(8), rank=0, **options) as first,
        fl.Loader(tars.shuffle().batch(8), rank=1, **options) as second,
    ):
        for _ in range(2):
            steps = zip(first, second, strict=True)
            assert sorted(key for one, other in steps for key in keys_of(one + other)) == KEYS
    downloads = [path for method, path in s3.requests if method == "GET"]
    assert sorted(downloads) == [f"/bucket/{shard}.tar" for shard in range(SHARDS)]


def test_a_small_parquet_file_of_many_row_groups_takes_a_few_requests(s3):
    table = pa.table({"n": range(10_000), "s": list(map(str, range(10_000)))})
    pq.write_table(table, data := io.BytesIO(), row_group_size=100)
    rows = datasets.Parquet(s3.write("a.parquet", data.getvalue())).shuffle()
    assert sorted(row["n"] for row in rows) == list(range(10_000))
    assert len(s3.requests) <= 4


def test_a_source_is_made_through_half_a_second_of_503(s3, tars):
    s3.fail_for(0.5)
    assert keys_of(datasets.TarShards(f"{s3.url}/*.tar")) == KEYS
