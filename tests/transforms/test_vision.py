"""Image transforms, against Pillow and torchvision."""

import io
import os
import struct
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import epoch_of, frozen
from torchvision.transforms import v2

import feedline as fl
from feedline import transforms, vision

PHOTOS = Path(__file__).resolve().parents[3] / "shared/data/photos"


def picture(height=90, width=120, seed=0):
    """Smooth colour with some grain, like a photograph."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC))
    return (smooth + rng.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8)


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, kind, **options)
    return file.getvalue()


def distance(left, right):
    left, right = np.asarray(left), np.asarray(right)
    assert left.shape == right.shape
    return np.abs(left.astype(float) - right).mean()


def draws(transform, image, count):
    return list(fl.source([image] * count).map(transform))


class TestDecode:
    @pytest.mark.parametrize(
        ("mode", "kind", "options"),
        [
            ("RGB", "JPEG", {}),
            ("RGB", "JPEG", {"progressive": True}),
            ("CMYK", "JPEG", {}),
            ("L", "JPEG", {}),
            ("P", "PNG", {"transparency": 3}),
            ("RGBA", "PNG", {}),
            ("LA", "PNG", {}),
            ("1", "PNG", {}),
            ("RGB", "WEBP", {"lossless": True}),
            ("P", "GIF", {}),
            ("RGB", "BMP", {}),
        ],
    )
    def test_gives_three_correct_channels(self, mode, kind, options):
        original = Image.fromarray(picture()).convert(mode)
        image = vision.Decode()(encoded(original, kind, quality=95, **options))
        assert image.dtype == np.uint8 and image.flags.writeable
        assert distance(image, original.convert("RGB")) < (5 if kind == "JPEG" else 0.01)

    def test_scales_sixteen_bits(self):
        grey = picture()[..., 0]
        image = vision.Decode()(encoded(grey.astype(np.uint16) * 257, "PNG"))
        assert (image == grey[..., None]).all()

    @pytest.mark.parametrize("kind", ["JPEG", "PNG"])
    @pytest.mark.parametrize("orientation", range(1, 9))
    def test_turns_the_image_upright_unless_told_not_to(self, orientation, kind):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(picture(), kind, exif=exif)
        stored = Image.open(io.BytesIO(data))
        assert distance(vision.Decode(apply_exif_orientation=False)(data), stored) < 0.5
        assert distance(vision.Decode()(data), ImageOps.exif_transpose(stored)) < 0.5

    @pytest.mark.parametrize(("min_size", "height"), [(50, 50), (51, 100), (200, 200), (201, 400)])
    def test_min_size_decodes_at_a_reduced_scale(self, min_size, height):
        original = Image.fromarray(picture(400, 800))
        image = vision.Decode(min_size=min_size)(encoded(original, quality=95))
        assert distance(image, original.reduce(400 // height)) < 5

    @pytest.mark.parametrize(
        ("data", "cause"),
        [
            (b"", "empty"),
            (b"<html>Not found</html>", "<html>"),
            (encoded(picture())[:-900], "truncated"),
            (encoded(picture(), progressive=True)[:-900], "truncated"),
            (encoded(picture(), "PNG")[:-900], "truncated"),
            (encoded(picture())[:30], "Replace or remove"),
        ],
        ids=range(6),
    )
    def test_a_damaged_file_is_a_bad_sample(self, data, cause):
        with pytest.raises(fl.SampleError, match=rf"map\(Decode\) failed on sample 1.*{cause}"):
            list(fl.source([encoded(picture()), data]).map(vision.Decode()))

    def test_refuses_too_many_pixels_from_the_header(self):
        data = bytearray(encoded(picture()))
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60000, 60000)
        with pytest.raises(fl.DataError, match="60000 x 60000 pixels, and the limit"):
            vision.Decode()(data)


class TestGeometry:
    @pytest.mark.parametrize("shape", [(90, 120), (121, 77), (30, 41)])
    @pytest.mark.parametrize(
        ("name", "options"),
        [
            ("Resize", {"size": 50}),
            ("Resize", {"size": [50], "max_size": 60}),
            ("Resize", {"size": (20, 200)}),
            ("CenterCrop", {"size": 36}),
            ("CenterCrop", {"size": (33, 100)}),
            ("RandomHorizontalFlip", {"p": 1}),
            ("RandomResizedCrop", {"size": 32, "scale": (9, 9), "ratio": (1, 1)}),
        ],
    )
    def test_agrees_with_torchvision(self, name, options, shape):
        image = picture(*shape)
        expected = getattr(v2, name)(**options)(Image.fromarray(image))
        limit = 2 if "Resize" in name else 1e-9
        assert distance(getattr(vision, name)(**options)(image), expected) < limit

    @pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
    def test_padding_agrees_with_torchvision(self, mode):
        options = {"size": (96, 124), "padding": (1, 2, 3, 4), "padding_mode": mode, "fill": 7}
        expected = v2.RandomCrop(**options)(Image.fromarray(picture()))
        assert distance(vision.RandomCrop(**options)(picture()), expected) == 0

    @pytest.mark.parametrize("side", [300, 330, 450, 670, 700, 1500])
    def test_shrinking_is_antialiased(self, side):
        images = [Image.fromarray(picture(side, side))]
        images += [Image.open(path).convert("RGB") for path in sorted(PHOTOS.glob("*.JPEG"))[::4]]
        errors = []
        for image in images:
            size = [max(round(length * 224 / side), 1) for length in image.size]
            ours = vision.Resize(size[::-1])(np.asarray(image))
            errors.append(distance(ours, image.resize(size, Image.BILINEAR)))
        assert np.mean(errors) < 2

    def test_fine_stripes_turn_grey(self):
        stripes = np.tile(np.array([0, 255], np.uint8), (200, 100))
        assert np.ptp(vision.Resize(90)(stripes)[:, 2:-2]) < 60
        assert np.ptp(vision.Resize(90, antialias=False)(stripes)) > 200

    def test_random_crop_reaches_every_place(self):
        crops = draws(vision.RandomCrop(2), np.arange(16, dtype=np.uint8).reshape(4, 4), 200)
        assert {int(crop[0, 0]) for crop in crops} == {0, 1, 2, 4, 5, 6, 8, 9, 10}

    def test_a_crop_larger_than_the_image_names_the_remedy(self):
        with pytest.raises(fl.SampleError, match="pad_if_needed=True"):
            draws(vision.RandomCrop(100), picture(), 1)
        assert vision.RandomCrop(100, pad_if_needed=True)(picture()).shape == (100, 100, 3)

    def test_resized_crops_are_drawn_like_torchvisions(self):
        torch.manual_seed(0)
        theirs, rng = v2.RandomResizedCrop(8), np.random.default_rng(0)
        drawn = [theirs.make_params([torch.empty(3, 90, 120)]) for _ in range(3000)]
        expected = [[box[key] for key in ("top", "left", "height", "width")] for box in drawn]
        boxes = [vision.RandomResizedCrop(8)._box(90, 120, rng) for _ in range(3000)]
        assert np.allclose(np.mean(boxes, 0), np.mean(expected, 0), atol=2)
        assert np.allclose(np.std(boxes, 0), np.std(expected, 0), atol=2)


@pytest.mark.parametrize(
    "options",
    [{"brightness": (1.3, 1.3)}, {"contrast": (0.6, 0.6)}, {"saturation": (1.5, 1.5)}]
    + [{"hue": (shift, shift)} for shift in (-0.2, 0.1)],
)
def test_color_jitter_agrees_with_torchvision(options):
    expected = v2.ColorJitter(**options)(torch.from_numpy(picture()).permute(2, 0, 1))
    assert distance(vision.ColorJitter(**options)(picture()), expected.permute(1, 2, 0)) < 2


@pytest.mark.parametrize("image", [picture(), picture()[..., 0], picture()[::2, ::-1]])
def test_to_tensor_agrees_with_torchvision(image):
    expected = v2.functional.to_dtype(v2.functional.to_image(image.copy()), scale=True)
    assert frozen(vision.ToTensor()(image)) == frozen(expected.numpy())


@pytest.mark.parametrize(
    "build",
    [
        lambda: vision.Resize(0),
        lambda: vision.Resize((1, 2, 3)),
        lambda: vision.Resize(8, "lanczos"),
        lambda: vision.RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: vision.RandomHorizontalFlip(2),
        lambda: vision.ColorJitter(hue=0.6),
        lambda: vision.Albumentations(abs),
    ],
)
def test_wrong_arguments_are_refused(build):
    with pytest.raises(fl.ArgumentError):
        build()


def test_a_missing_decode_is_named():
    with pytest.raises(fl.SampleError, match=r"Put vision.Decode\(\) before it"):
        draws(vision.Resize(8), encoded(picture()), 1)


def recipe(between=lambda pipe: pipe):
    files = [fl.Example(encoded(picture(seed=n)), n % 3) for n in range(40)]
    pipe = fl.source(files).map(vision.Decode()).shuffle().map(vision.RandomResizedCrop(48))
    pipe = pipe.map(vision.RandomHorizontalFlip()).map(vision.ColorJitter(0.2, 0.2, 0.2, 0.1))
    pipe = pipe.map(vision.ToTensor()).map(transforms.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)))
    return between(pipe).batch(20).collate()


def test_the_one_pass_form_gives_the_same_bits_and_is_the_same_in_workers(service):
    expected = epoch_of(fl.Loader(recipe(lambda pipe: pipe.map(lambda x: x)), workers=0))
    with fl.Loader(recipe(), address=service) as loader:
        assert epoch_of(loader) == expected
        assert epoch_of(loader)[0][0] != expected[0][0]


def test_draws_follow_the_sample_and_not_the_batch_size():
    crops = fl.source([picture()] * 12).map(vision.RandomCrop(8))
    assert frozen(list(crops.batch(5).unbatch())) == frozen(list(crops))
    assert len({crop.tobytes() for crop in crops}) == 12


def test_input_col_names_the_field():
    samples = fl.source([{"image": encoded(picture()), "id": 7}])
    steps = vision.Decode(), vision.RandomCrop(8), vision.ToTensor(), transforms.Normalize(0, 1)
    for step in steps:
        samples = samples.map(step, input_col="image")
    (batch,) = samples.batch(1).collate()
    assert (batch["image"].shape, batch["id"].tolist()) == ((1, 3, 8, 8), [7])


@pytest.mark.parametrize("mixing", [vision.MixUp, vision.CutMix])
@pytest.mark.parametrize("collates", [True, False])
def test_mixed_labels_say_how_much_of_each_image_there_is(mixing, collates):
    # Each image is filled with its label.
    samples = [(np.full((3, 16, 16), n % 4, np.float32), n % 4) for n in range(40)]
    batches = fl.source(samples).batch(4)
    mixed = list((batches.collate() if collates else batches).map(mixing(num_classes=4)))
    for images, labels in mixed:
        assert np.allclose(labels.sum(1), 1)
        assert np.allclose(images.mean((1, 2, 3)), labels @ np.arange(4), atol=1e-5)
    assert len({labels.tobytes() for _, labels in mixed}) > 5


def test_mixing_needs_the_number_of_classes():
    batches = fl.source([(np.zeros((3, 4, 4), np.float32), 5)]).batch(1).collate()
    with pytest.raises(fl.SampleError, match="num_classes is 3"):
        list(batches.map(vision.MixUp(num_classes=3)))


@pytest.mark.slow
def test_albumentations_is_seeded_for_each_sample(service):
    assert os.environ["NO_ALBUMENTATIONS_UPDATE"]
    import albumentations as a

    augment = vision.Albumentations(a.Compose([a.RandomCrop(8, 8), a.GaussNoise(p=1)]))
    pipe = fl.source([picture()] * 8).map(augment)
    assert len({crop.tobytes() for crop in pipe}) == 8
    with fl.Loader(pipe.batch(3), address=service) as loader:
        assert frozen([crop for batch in loader for crop in batch]) == frozen(list(pipe))


class Record:
    """Has fields by name, but is no mapping."""

    def __init__(self, **fields):
        vars(self).update(fields)

    def __iter__(self):
        return iter(vars(self))

    def __getitem__(self, name):
        return getattr(self, name)

    def __setitem__(self, name, value):
        setattr(self, name, value)


class TestShortcuts:
    """A crop that directly follows a decode or a cache gives what it gives after a plain map."""

    @pytest.mark.parametrize("cached", [False, True])
    def test_they_change_no_pixel_and_print_nothing(self, cached, capfd):
        options = [{"subsampling": mode} for mode in range(3)]
        options += [{"progressive": True}, {"restart_marker_rows": 1}]
        files = [encoded(picture(150 + 7 * n, 131), **each) for n, each in enumerate(options)]
        files += [encoded(picture(200, 100)[..., 0]), encoded(np.zeros((300, 90, 3), np.uint8))]
        files += [files[0] + files[1], *map(Path.read_bytes, sorted(PHOTOS.glob("*.JPEG"))[::6])]
        images = fl.source(files * 8).map(vision.Decode())
        images = images.cache() if cached else images

        def crops(pipe):
            loader = fl.Loader(pipe.shuffle().map(vision.RandomResizedCrop(32)), workers=0)
            return np.array([*loader, *loader])

        assert np.array_equal(crops(images), crops(images.map(lambda image: image)))
        assert capfd.readouterr().err == ""

    @pytest.mark.parametrize("is_float", [False, True])
    @pytest.mark.parametrize("field", [None, "image"])
    @pytest.mark.parametrize("crop", [vision.RandomResizedCrop((12, 20)), vision.RandomCrop(9)])
    def test_work_that_is_left_to_collate_gives_the_same_batches(self, crop, field, is_float):
        images = [picture(80 + n, 90, n) for n in range(12)]
        samples = [{field: image} if field else (image, 3) for image in images]
        steps = [crop, vision.RandomHorizontalFlip()]
        steps += [vision.ToTensor(), transforms.Normalize([0.1, 0.2, 0.3], 0.5)] * is_float

        def epochs(between):
            # With room for half of them, a batch has both stored and fresh images.
            pipe = fl.source(samples).cache(max_bytes=150_000).shuffle()
            for step in steps:
                pipe = between(pipe.map(step, input_col=field))
            loader = fl.Loader(pipe.batch(6).collate(), workers=0, seed=1)
            return frozen([*loader, *loader])

        assert epochs(lambda pipe: pipe) == epochs(lambda pipe: pipe.map(lambda sample: sample))

    def test_flipped_images_that_differ_in_size_are_refused_by_shape(self):
        pipe = fl.source([picture(8, 8), picture(8, 9)]).map(vision.RandomHorizontalFlip(1))
        with pytest.raises(fl.SampleError, match=r"has shape \(8, 9, 3\)"):
            list(pipe.batch(2).collate())

    def test_a_sample_that_collate_keeps_whole_holds_an_array(self):
        pipe = fl.source([Record(image=picture())])
        flips = pipe.map(vision.RandomHorizontalFlip(1), input_col="image")
        ((record,),) = flips.batch(1).collate()
        assert np.array_equal(record["image"], picture()[:, ::-1])

    def test_a_view_keeps_no_photograph_alive_until_collate(self):
        photographs, counts = [], []

        def corner(image):
            photographs.append(weakref.ref(image))
            counts.append(sum(each() is not None for each in photographs))
            return image[:8, :8]

        pipe = fl.source([encoded(picture(16, 16))] * 64).map(vision.Decode()).map(corner)
        pipe = pipe.map(vision.RandomHorizontalFlip()).map(vision.ToTensor())
        list(pipe.batch(64).collate())
        assert max(counts) <= 16

    def test_a_cached_label_map_stays_writable(self):
        samples = [(picture(size, size), np.zeros((200, 200), np.uint8)) for size in (8, 100)]
        loader = fl.Loader(fl.source(samples).cache().map(vision.Resize(4)), workers=0)
        assert all(mask.flags.writeable for _, mask in [*loader, *loader])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_cut_mix_cuts_the_same_box_from_channels_last(dtype):
    pixels = np.random.default_rng(0).integers(256, size=(40, 12, 16, 3)).astype(dtype)

    def mixed(images):
        batches = fl.source((images, np.arange(40) % 5)).batch(4).collate()
        return batches.map(vision.CutMix(1.0, 5))

    pairs = zip(mixed(pixels), mixed(pixels.transpose(0, 3, 1, 2)), strict=True)
    for (last, labels), (first, expected) in pairs:
        assert np.array_equal(last.transpose(0, 3, 1, 2), first)
        assert np.array_equal(labels, expected)


def test_mixing_takes_a_column_of_class_numbers():
    def labels(targets):
        batches = fl.source((np.zeros((4, 1, 8, 8)), targets)).batch(4).collate()
        return batches.map(vision.MixUp(0.2, 5))[0][1]

    assert np.array_equal(labels(np.arange(4)[:, None]), labels(np.arange(4)))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_cut_mix_needs_the_layout_of_many_channels(layout):
    bands = np.stack([np.zeros((32, 32, 13), "f"), np.ones((32, 32, 13), "f")])
    axes = (0, 1, 2, 3) if layout == "NHWC" else (0, 3, 1, 2)
    batches = fl.source([(bands.transpose(axes), np.arange(2))])
    with pytest.raises(fl.SampleError, match='layout="NCHW" or layout="NHWC"'):
        list(batches.map(vision.CutMix(1.0, 2)))
    ((mixed, labels),) = batches.map(vision.CutMix(1.0, 2, layout))
    shares = mixed.transpose(np.argsort(axes))[0].mean((0, 1))
    assert labels[0, 1] > 0 and np.allclose(shares, labels[0, 1])


@pytest.mark.parametrize("pixels", [np.float32([[0.2, 0.9]]), np.int32([[-5, 70_000]])])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_an_image_with_no_known_white_needs_unchanged(pixels, mode):
    data = encoded(pixels, "TIFF")
    with pytest.raises(fl.DataError, match='mode="unchanged"'):
        vision.Decode(mode=mode)(data)
    assert frozen(vision.Decode(mode="unchanged")(data)) == frozen(pixels)


def test_an_image_folder_passes_over_no_image(tmp_path):
    (folder := tmp_path / "cat").mkdir()
    kinds = {"jpg": "JPEG", "jfif": "JPEG", "JPE": "JPEG", "jp2": "JPEG2000", "qoi": "QOI"}
    kinds["avif"] = "AVIF"
    Image.init()
    kinds = {suffix: kind for suffix, kind in kinds.items() if kind in Image.SAVE}
    for suffix, kind in kinds.items():
        data = encoded(np.full((8, 8, 3), (200, 90, 10), np.uint8), kind)
        (folder / f"{suffix}.{suffix}").write_bytes(data)
        with pytest.raises(fl.DataError, match="Replace or remove"):
            vision.Decode()(data[:-12])
    for name in "notes.txt", "jpg.heic":  # the latter has been converted
        (folder / name).touch()
    images = [image for image, _ in fl.datasets.ImageFolder(tmp_path).map(vision.Decode())]
    assert len(images) == len(kinds) and np.allclose(images, (200, 90, 10), atol=4)
    (folder / "phone.HEIC").touch()
    with pytest.raises(fl.DataError, match=r"phone\.HEIC.*can't read.*Convert"):
        fl.datasets.ImageFolder(tmp_path)


@pytest.mark.slow
def test_the_steps_of_an_albumentations_compose_draw_independently():
    import albumentations as a

    flips = vision.Albumentations(a.Compose([a.HorizontalFlip(), a.VerticalFlip()]))
    images = fl.source([np.arange(12, dtype=np.uint8).reshape(2, 2, 3)] * 64).map(flips)
    assert {image[0, 0, 0] for image in images} == {0, 3, 6, 9}
