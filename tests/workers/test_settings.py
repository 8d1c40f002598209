"""Process-wide settings that change results hold in the workers too."""

import csv
import decimal
import gc
import io

import numpy as np
import pytest
from PIL import Image, ImageFile

import feedline as fl


def in_a_worker(function, **placement):
    pipe = fl.source([0]).map(lambda _: function())
    with fl.Loader(pipe, **(placement or {"workers": 1})) as loader:
        return next(iter(loader))


@pytest.mark.slow
def test_torchs_default_dtype():
    import torch

    torch.set_default_dtype(torch.float64)
    try:
        assert in_a_worker(lambda: torch.tensor(0.1).item()) == 0.1
    finally:
        torch.set_default_dtype(torch.float32)


def test_pillows_settings_hold_where_a_worker_imports_it_late(monkeypatch, service):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    truncated = file.getvalue()[:-500]

    def read():
        import PIL.Image

        return PIL.Image.open(io.BytesIO(truncated)).tobytes(), PIL.Image.MAX_IMAGE_PIXELS

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert in_a_worker(read) == in_a_worker(read, address=service) == read()


def test_the_collector_is_as_usual_after_a_job_has_loaded():
    assert in_a_worker(lambda: (gc.isenabled(), gc.get_threshold())) == (True, gc.get_threshold())


def test_numpys_error_handling():
    with np.errstate(divide="raise"), pytest.raises(fl.SampleError, match="divide by zero"):
        in_a_worker(lambda: np.ones(1) / 0)


def test_the_standard_librarys_settings():
    def read():
        return str(decimal.Decimal(1) / 3), csv.field_size_limit()

    before = csv.field_size_limit(1 << 30)
    try:
        with decimal.localcontext(prec=3):
            assert in_a_worker(read) == ("0.333", 1 << 30)
    finally:
        csv.field_size_limit(before)


@pytest.mark.slow
def test_the_settings_of_jax_pandas_and_opencv():
    import cv2
    import jax
    import pandas as pd

    def read():
        import cv2
        import jax
        import pandas as pd

        return jax.config.jax_enable_x64, str(pd.Series(["a"]).dtype), cv2.useOptimized()

    jax.config.update("jax_enable_x64", True)
    cv2.setUseOptimized(False)
    try:
        with pd.option_context("future.infer_string", False):
            assert in_a_worker(read) == (True, "object", False)
    finally:
        jax.config.update("jax_enable_x64", False)
        cv2.setUseOptimized(True)
