"""Image files with labels: by folder, or from a list."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.datasets.file_sources import WholeFiles
from feedline.datasets.lines import scans, text
from feedline.datasets.printing import PrintsFiles
from feedline.errors import ArgumentError, DataError
from feedline.example import Example
from feedline.ops.sources import CompactList, FileList
from feedline.pipes.dataset import Dataset
from feedline.progress import progress_bar
from feedline.storage import compression, files, options, urls
from feedline.vision.images import EXTENSIONS, readable_extensions

# The extensions that counted for a state of format 1 or 2.
_FIRST_EXTENSIONS = re.compile(r"\.(jpe?g|png|webp|bmp|gif|tiff?|p[pgbn]m)$", re.IGNORECASE)
# Images that Pillow may have no reader for, which must not be passed over as if they were none.
_OTHER_IMAGES = re.compile(
    r"\.(hei[cf]|hif|jx[lr]|exr|hdr|pam|svg|eps|dcm|dng|cr[23]|nef|arw|orf|raf|rw2|[we]mf|avifs"
    r"|psd|tga|pcx|dds|dib|ico)$",
    re.IGNORECASE,
)
_NOT_LISTED = "is not an id, numeric labels and a path, with only tabs between. Correct it."


class _ImageFiles(WholeFiles, PrintsFiles, Dataset):
    """`faults` says, by index, why a sample is bad before it is read."""

    def __init__(
        self, root: str, paths: Sequence[str], labels: Any, faults: dict[int, str]
    ) -> None:
        self._root, self._faults = root, faults
        self._paths = CompactList(paths)
        self._file_list = FileList(self._paths, (), options.carriers([root, *paths]))
        self.targets = labels

    def __getitem__(self, index: int) -> Example:
        if self._faults and (fault := self._faults.get(range(len(self))[index])):
            raise DataError(fault)
        label = self.targets[index]
        data = self._contents(self._path(index))
        return Example(data, label.copy() if label.ndim else label.item())

    def _path(self, index: int) -> str:
        path = self._paths[index]
        return path if files.is_url(path) else posixpath.join(self._root, path)


class ImageFolder(_ImageFiles):
    """`Example(encoded bytes, label)` for each image under `root/CLASS/`, with random access.

    Each folder in `root` is a class. Classes and images are in sorted order. Map `vision.Decode()`
    to get pixels.

    Attributes:
        classes: The folders' names, by label.
        targets: The label of each sample, as an array.

    Examples:
        >>> from pathlib import Path
        >>> for name in ("cat", "dog"):
        ...     Path("pets", name).mkdir(parents=True)
        ...     _ = Path("pets", name, "1.jpg").write_bytes(b"a JPEG")
        >>> pets = datasets.ImageFolder("pets")
        >>> image, label = pets[1]
        >>> image, pets.classes[label]
        (b'a JPEG', 'dog')

    Notes:
        It takes the extensions of Pillow's images, in any letter case. Hidden files and folders
        don't count. An image that `vision.Decode` can't read, such as a `.heic`, is refused unless
        a readable one of the same name lies beside it. An original in a rarer format, such as
        `a.psd` beside `a.png`, is left out.
    """

    def __init__(self, root: files.Path, *, storage_options: files.StorageOptions = None) -> None:
        root = files.located("ImageFolder", root, storage_options).rstrip("/")
        with progress_bar("ImageFolder: listing files"):
            folders, paths = _remote_tree(root) if files.is_url(root) else _local_tree(root)
        self.classes = sorted(folders)
        images = _images(root, paths)
        if loose := [path for path in images if "/" not in path]:
            raise DataError(
                f"{files.shown(root)}/{loose[0]} is in no class's folder. Move the images to "
                "ROOT/CLASS/, or list them with ImageList."
            )
        numbers = {name: number for number, name in enumerate(self.classes)}
        labelled = sorted((numbers[path.partition("/")[0]], path) for path in images)
        labels = np.array([label for label, _ in labelled], np.int64)
        empty = np.flatnonzero(np.bincount(labels, minlength=len(self.classes) or 1) == 0)
        if empty.size:
            folder = posixpath.join(files.shown(root), *self.classes[empty[0] :][:1])
            raise DataError(
                f"{folder} holds no image with an extension that Pillow knows. Each folder in the "
                "root is a class, and needs at least one."
            )
        super().__init__(root, [path for _, path in labelled], labels, {})

    def _may_have_had(self, length: int) -> bool:
        return length == sum(1 for n in range(len(self)) if _FIRST_EXTENSIONS.search(self._path(n)))


def _images(root: str, paths: list[str]) -> list[str]:
    """An image in a rarer format is left out if its converted copy lies beside it."""
    usual = tuple(f".{name}" for name in EXTENSIONS)
    images = [path for path in paths if path.lower().endswith(usual)]
    # A rarer extension in the root itself is no stray sample, but such as the folder's icon.
    others = [path for path in set(paths) - set(images) if "/" in path]
    stems = {path.rpartition(".")[0] for path in images} if others else set()
    others = [path for path in others if path.rpartition(".")[0] not in stems]
    readable = tuple(f".{name}" for name in readable_extensions()) if others else ()
    rarer = [path for path in others if path.lower().endswith(readable)]
    stems = {path.rpartition(".")[0] for path in rarer}
    unread = [p for p in others if _OTHER_IMAGES.search(p) and p.rpartition(".")[0] not in stems]
    if unread:
        raise DataError(
            f"{files.shown(root)}/{min(unread)} is an image in a format that vision.Decode can't "
            f"read, and there are {len(unread):,} such. Convert them or move them away, or list "
            "the files with ImageList and decode them with a function of your own."
        )
    return images + rarer


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _local_tree(root: str) -> tuple[list[str], list[str]]:
    """The folders in the root, and every file's path from it."""

    def below(prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        folder = os.path.realpath(os.path.join(root, prefix))
        for entry in [] if folder in ancestors else list(os.scandir(folder)):
            if _is_hidden(entry.name):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
                continue
            if not prefix:
                folders.append(entry.name)
            yield from below(f"{prefix}{entry.name}/", ancestors | {folder})

    folders: list[str] = []
    return folders, files.retried(root, lambda: list(below("", frozenset())))


def _remote_tree(root: str) -> tuple[list[str], list[str]]:
    found = urls.listing(f"{root}/", is_deep=True)
    paths = [path for path in found if not any(map(_is_hidden, path.split("/")))]
    return list({path.partition("/")[0] for path in paths if "/" in path}), paths


class ImageList(_ImageFiles):
    """`Example(encoded bytes, label)` for each image in a list, with random access.

    Args:
        paths: A list of paths or URLs, without patterns. Or the path of a `.lst` file, in which
            each line has an id, one or more labels and a path, with tabs between.
        labels: One for each path, by default its position. Strings are numbered in sorted order,
            and the attribute `classes` lists them.
        root: Where relative paths start: by default the `.lst` file's folder, or the working one.
        encoding: That of the `.lst` file.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("a.jpg").write_bytes(b"a JPEG")
        >>> images = datasets.ImageList(["a.jpg", "b.jpg"], ["dog", "cat"])
        >>> tuple(images[0]), images.classes
        ((b'a JPEG', 1), ['cat', 'dog'])
    """

    def __init__(
        self,
        paths: files.Paths,
        labels: Sequence[Any] | None = None,
        root: files.Path | None = None,
        encoding: str = "utf-8",
        *,
        storage_options: files.StorageOptions = None,
    ) -> None:
        root = None if root is None else files.located("ImageList", root, storage_options)
        given: Any = labels
        faults: dict[int, str] = {}
        if isinstance(paths, str | os.PathLike):
            if labels is not None:
                raise ArgumentError("ImageList: a .lst file has its own labels. Leave labels out.")
            listing = files.located("ImageList", paths, storage_options)
            names, given, faults = _read_listing(listing, text.codec("ImageList", encoding))
            root = posixpath.dirname(listing) if root is None else root
        else:
            names = [os.fspath(path) for path in paths]
        names = files.labelled("ImageList", names, storage_options)
        targets = np.arange(len(names)) if given is None else np.asarray(given)
        if targets.shape[:1] != (len(names),):
            raise ArgumentError(f"ImageList: give {len(names):,} labels, one for each path.")
        if targets.dtype.kind not in "biuf":
            classes, targets = np.unique(targets.astype(str), return_inverse=True)
            self.classes = classes.tolist()
        else:
            self.classes = np.unique(targets).tolist()
        super().__init__(files.located("ImageList", root or "."), names, targets, faults)


def _read_listing(path: str, encoding: str) -> tuple[list[str], Any, dict[int, str]]:
    """The paths, the labels, and by index what is wrong with each bad line."""
    names, labels, lines, faults = list[str](), list[list[float]](), list[int](), dict[int, str]()

    def records() -> Iterator[text.Record]:
        for record in text.lines(text.Block(path), encoding):
            if line := record.text.strip():
                name, numbers = _listed(line)
                names.append(name)
                labels.append(numbers)
                lines.append(record.line)
                if not numbers and not record.problem:
                    record = record._replace(problem=f"{text.excerpt(record)} {_NOT_LISTED}")
                yield record

    try:
        for index, record in enumerate(scans.of_right_kind(path, records())):
            if record.problem:
                faults[index] = str(text.fault(path, record, record.problem))
    except compression.DamagedStream as error:
        faults[len(names)] = str(error)
        names.append("")
        labels.append([])
    for index in faults:
        labels[index] = []
    widths = Counter(map(len, filter(None, labels)))
    if not widths:
        raise DataError(faults.get(0, f"{files.shown(path)} lists no image. Check the path."))
    width = widths.most_common(1)[0][0]
    # A bad line borrows a good one's labels, so that it adds no class and changes no type.
    stand_in = next(numbers for numbers in labels if len(numbers) == width)
    for index, numbers in enumerate(labels):
        if len(numbers) != width:
            labels[index] = stand_in
            if numbers:
                why = f"{len(numbers)} label(s), where other lines have {width}. Check its tabs."
                faults[index] = str(text.fault(path, text.Block(path, line=lines[index]), why))
    table = np.array(labels)
    if width > 1:
        return names, table.astype(np.float32), faults
    return names, table[:, 0].astype(np.int64) if (table % 1 == 0).all() else table[:, 0], faults


def _listed(line: str) -> tuple[str, list[float]]:
    """The path and the labels, of which a bad line has none."""
    *cells, name = line.split("\t")
    try:
        number, *labels = map(float, cells)
    except ValueError:
        return "", []
    return name, labels if number.is_integer() else []
