"""`feedline preview`: what a pipe gives, as pictures with captions or else as a table."""

import math
import reprlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, cast

import click
import numpy as np
from rich.console import Console

from feedline.cli import media_fields, sample_pictures
from feedline.cli.media_fields import MASK_WORDS, Array, Sample, fields_of, is_named, rows_of
from feedline.cli.options import PIPE_HELP, given, load_pipe, own_loader, table
from feedline.client.loader import Loader
from feedline.graph.graph import Graph
from feedline.ops.maps import Call, Collate
from feedline.protocol.errors import scrubbed
from feedline.transforms import Normalize

# Pictures, and for each the fields that it doesn't show.
Drawn = tuple[list[Any], list[Sample]]


@click.command(epilog=PIPE_HELP)
@click.argument("pipe")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="grid.png",
    show_default=True,
    help="Where to draw.",
)
@click.option("--count", type=click.IntRange(1, 1024), default=16, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
def preview(pipe: str, output: Path, count: int, seed: int) -> None:
    """Draw the first images, clips or sounds of PIPE, or print a table of samples."""
    with own_loader(load_pipe(pipe), workers=0, **given(seed=seed)) as loader:
        samples, graph = list(islice(_samples(loader), count)), loader._plan.graph
    if bad := loader.errors:
        click.echo(f"Bad samples were skipped or replaced: {len(bad)}.", err=True)
    if not samples:
        raise click.ClickException(f"{pipe} is empty.")
    name_of = partial(_label, classes=_class_names(graph))
    if drawn := _clips(samples, graph):
        noun = "clips"
    elif drawn := _images(samples, graph, name_of):
        noun = "images"
    elif drawn := _sounds(samples, graph):
        noun = "sounds"
    else:
        _print_table(samples)
        return
    pictures, others = drawn
    captions = [_caption(fields, name_of) for fields in others]
    try:
        sample_pictures.draw_grid(pictures, captions).save(output)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Can't write {output}: {error}.") from error
    click.echo(f"Drew {len(samples)} {noun} in {click.format_filename(output)}")


def _samples(loader: Loader) -> Iterator[Sample]:
    graph = loader._plan.graph
    collates = [node for node in graph.nodes if isinstance(node, Collate)]
    is_by_user = not collates or any(node.user_code for node in collates)
    for element in loader:
        assert loader.info
        if graph.output.batched and isinstance(element, list):
            yield from map(fields_of, element)
        elif collates or graph.output.batched:
            yield from rows_of(element, len(loader.info.index), is_by_user) or [fields_of(element)]
        else:
            yield fields_of(element)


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


def _beside(samples: list[Sample], field: str) -> list[Sample]:
    return [_without(each, {field} | media_fields.padding_masks(each)) for each in samples]


def _images(samples: list[Sample], graph: Graph, name_of: Callable[[Any], str]) -> Drawn | None:
    if not (found := next(_columns(samples, media_fields.as_picture), None)):
        return None
    images = sample_pictures.as_bytes(found[1], _normalize(graph))
    others = _beside(samples, found[0])
    marks = [media_fields.marks_of(o, i.shape[:2]) for o, i in zip(others, images, strict=True)]
    is_marked = any(each.fields for each in marks)
    side = sample_pictures.MARKED_CELL if is_marked else sample_pictures.CELL
    pictures = []
    for number, (image, each) in enumerate(zip(images, marks, strict=True)):
        pictures.append(sample_pictures.draw_image(image, each, side, name_of))
        others[number] = _without(others[number], each.fields)
        for doubt in sample_pictures.doubts(each, image.shape[:2]):
            click.echo(f"Picture {number + 1}: {doubt}.", err=True)
    return pictures, others


def _clips(samples: list[Sample], graph: Graph) -> Drawn | None:
    if not (found := next(_columns(samples, media_fields.as_clip), None)):
        return None
    field, clips = found
    numbers = [sample_pictures.shown_frames(len(clip)) for clip in clips]
    frames = [clip[shown] for clip, shown in zip(clips, numbers, strict=True)]
    frames = sample_pictures.as_bytes(frames, _normalize(graph))
    return list(map(sample_pictures.draw_strip, frames, numbers)), _beside(samples, field)


def _sounds(samples: list[Sample], graph: Graph) -> Drawn | None:
    has_audio = any(type(f).__module__.startswith("feedline.audio") for f in _functions(graph))
    for field, sounds in _columns(samples, media_fields.as_sound):
        least = media_fields.SHORTEST_SOUND
        if has_audio or is_named(field, "audio|sound|speech|wav|flac|mp3|ogg"):
            least = media_fields.SHORTEST_NAMED_SOUND
        if max(sound.shape[1] for sound in sounds) >= least:
            pairs = zip(sounds, _beside(samples, field), strict=True)
            others = [{"": _size_and_peak(sound)} | fields for sound, fields in pairs]
            return sample_pictures.draw_waveforms(sounds), others
    return None


def _size_and_peak(sound: Array) -> str:
    return f"{sound.shape[1]:,} samples, peak {np.abs(sound).max(initial=0):.2g}"


def _functions(graph: Graph) -> list[Any]:
    return [node.function for node in graph.nodes if isinstance(node, Call)]


def _normalize(graph: Graph) -> Normalize | None:
    found = [function for function in _functions(graph) if isinstance(function, Normalize)]
    return found[0] if len(found) == 1 else None


def _class_names(graph: Graph) -> list[Any]:
    holders = (code for node in graph.nodes for code in node.user_code)
    found = [getattr(holder, "classes", None) for holder in holders]
    named = [classes for classes in found if isinstance(classes, list)]
    return named[0] if len(named) == 1 and all(type(name) is str for name in named[0]) else []


def _caption(fields: Sample, name_of: Callable[[Any], str]) -> str:
    """Text speaks for itself. Among several fields, the others go with their names."""
    parts = []
    for name, value in fields.items():
        is_bare = isinstance(value, str) or len(fields) == 1 or not is_named(name, "[a-z]")
        parts.append(name_of(value) if is_bare else f"{name}: {name_of(value)}")
    return ", ".join(parts)


def _label(value: Any, classes: list[Any]) -> str:
    if isinstance(value, int | np.integer) and 0 <= value < len(classes):
        return str(classes[value])
    if len(shape := getattr(value, "shape", ())) > 1 and math.prod(shape) > 10:
        return f"{value.dtype}{list(shape)}"
    return scrubbed(value) if isinstance(value, str) else _described(value)


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        text = scrubbed(np.array2string(value.ravel(), 200, 2, True, threshold=10))
        shows_all = value.size <= 10 and value.ndim <= 1
        return text if shows_all else f"{text} {value.dtype}{list(value.shape)}"
    if isinstance(value, str):
        text = scrubbed(value)
        return repr(text[:80]) + "…" * (len(text) > 80)
    return scrubbed(str(value) if isinstance(value, np.generic) else reprlib.repr(value))


def _print_table(samples: list[Sample]) -> None:
    names = list(dict.fromkeys(name for sample in samples for name in sample))
    rows = [{n: _described(each[n]) if n in each else "" for n in names} for each in samples]
    Console().print(table(rows, overflow="fold"))
