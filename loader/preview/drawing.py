"""Choosing what to draw of some samples: their clips, or else their images, or their sounds."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, cast

import numpy as np

from feedline.graph.graph import Graph
from feedline.preview import captions, media_fields, pipe_hints, sample_pictures
from feedline.preview.media_fields import MASK_WORDS, Array, Sample, is_named

# Pictures, for each the fields that it doesn't show, and doubts.
_Drawn = tuple[list[Any], list[Sample], list[str]]
# By the name of a field, its array in each sample.
_Views = dict[str, list[Array]]


class Drawing(NamedTuple):
    noun: str
    picture: Any
    doubts: list[str]


def draw(samples: list[Sample], graph: Graph) -> Drawing:
    """The picture is None if there is nothing to draw."""
    samples = list(map(media_fields.with_listed_views, samples))
    name_of = partial(captions.label, classes=pipe_hints.class_names(graph))
    kinds: dict[str, Callable[[list[Sample], Graph], _Drawn | None]]
    kinds = {"clips": _clips, "images": partial(_images, name_of=name_of), "sounds": _sounds}
    for noun, draw_each in kinds.items():
        if samples and (drawn := draw_each(samples, graph)):
            pictures, others, doubts = drawn
            texts = [captions.caption(fields, name_of) for fields in others]
            return Drawing(noun, sample_pictures.draw_grid(pictures, texts), doubts)
    return Drawing("samples", None, [])


def _columns(
    samples: list[Sample], convert: Callable[[str, Any], Array | None]
) -> Iterator[tuple[str, list[Array]]]:
    """The fields that `convert` takes in every sample. A mask comes after what it belongs to."""
    for name in sorted(samples[0], key=lambda name: is_named(name, f"{MASK_WORDS}|depth")):
        converted = (convert(name, sample.get(name)) for sample in samples)
        arrays = list(takewhile(lambda array: array is not None, converted))
        if len(arrays) == len(samples):
            yield name, cast(list[Array], arrays)


def _without(sample: Sample, names: set[str]) -> Sample:
    return {name: value for name, value in sample.items() if name not in names}


def _beside(samples: list[Sample], *fields: str) -> list[Sample]:
    return [_without(each, {*fields} | media_fields.padding_masks(each)) for each in samples]


def _as_bytes(views: _Views, graph: Graph) -> list[tuple[Array, ...]]:
    """For each sample, its views as uint8 RGB."""
    normalizes = pipe_hints.normalize_of_each(list(views), graph)
    return list(zip(*map(sample_pictures.as_bytes, views.values(), normalizes), strict=True))


def _image_views(samples: list[Sample], graph: Graph) -> _Views:
    """The first field that is an image, and those of the others that aren't its masks."""
    views: _Views = {}
    has_views = pipe_hints.has_views(graph)
    for name, images in _columns(samples, media_fields.as_picture):
        if views:
            first = next(iter(views.values()))[0]
            if media_fields.is_mask(name, samples[0][name], images, first, has_views):
                continue
        views[name] = images
    return views


def _images(samples: list[Sample], graph: Graph, name_of: Callable[[Any], str]) -> _Drawn | None:
    if not (views := _image_views(samples, graph)):
        return None
    images, others = _as_bytes(views, graph), _beside(samples, *views)
    marks = [media_fields.marks_of(o, i[0].shape[:2]) for o, i in zip(others, images, strict=True)]
    is_marked = any(each.fields for each in marks)
    side = sample_pictures.MARKED_CELL if is_marked else sample_pictures.CELL
    pictures, doubts = [], []
    for number, (each, marked) in enumerate(zip(images, marks, strict=True)):
        drawn = sample_pictures.draw_images(each, marked, side, name_of)
        pictures.append(sample_pictures.side_by_side(drawn, list(views)))
        others[number] = _without(others[number], marked.fields)
        found = sample_pictures.doubts(marked, each[0].shape[:2])
        doubts += [f"Picture {number + 1}: {doubt}." for doubt in found]
    return pictures, others, doubts


def _clips(samples: list[Sample], graph: Graph) -> _Drawn | None:
    found = list(_columns(samples, media_fields.as_clip))
    views = dict(found[:1] + [each for each in found[1:] if not is_named(each[0], "mask|seg")])
    if not views:
        return None
    shown = {
        name: [clip[sample_pictures.shown_frames(len(clip))] for clip in clips]
        for name, clips in views.items()
    }
    pictures = []
    for number, frames in enumerate(_as_bytes(shown, graph)):
        lengths = [len(clips[number]) for clips in views.values()]
        strips = sample_pictures.draw_strips(frames, lengths)
        pictures.append(sample_pictures.side_by_side(strips, list(views)))
    return pictures, _beside(samples, *views), []


def _sounds(samples: list[Sample], graph: Graph) -> _Drawn | None:
    has_audio = pipe_hints.has_audio(graph)
    for field, sounds in _columns(samples, media_fields.as_sound):
        least = media_fields.SHORTEST_SOUND
        if has_audio or is_named(field, "audio|sound|speech|wav|flac|mp3|ogg"):
            least = media_fields.SHORTEST_NAMED_SOUND
        if max(sound.shape[1] for sound in sounds) >= least:
            pairs = zip(sounds, _beside(samples, field), strict=True)
            others = [{"": _size_and_peak(sound)} | fields for sound, fields in pairs]
            return sample_pictures.draw_waveforms(sounds), others, []
    return None


def _size_and_peak(sound: Array) -> str:
    return f"{sound.shape[1]:,} samples, peak {np.abs(sound).max(initial=0):.2g}"
