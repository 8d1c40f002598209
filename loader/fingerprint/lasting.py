"""The fingerprint that is stored with a pipe's saved elements, and compared in later runs.

Between runs, files are edited and libraries are upgraded. So beyond what a shared job's fingerprint
has, it holds the version of every file that the pipe names, and of every library that it uses.
"""

import contextlib
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from importlib import metadata
from itertools import chain
from typing import Any

from feedline.errors import UnreachableError
from feedline.fingerprint import kinds, named_paths, of_pipes
from feedline.fingerprint.descriptions import Describer
from feedline.fingerprint.digests import Description, difference, digest
from feedline.graph.graph import Graph
from feedline.ops.sources import FileList, FromFiles, Source
from feedline.storage import files, threads, versions
from feedline.storage.urls import Stat
from feedline.text import hugging_face
from feedline.workers.own_code import is_library, names_in
from feedline.workers.reach import is_options

# As JSON data.
Fingerprint = dict[str, Any]

# Further files are in one digest, so that the manifest stays small.
_NAMED_FILES = 1000
_RANK_CALLS = frozenset({"get_rank", "get_world_size", "process_index", "process_count"})
_NO_DATA = "/proc/", "/sys/", "/dev/std", "/dev/fd/"
_SCRATCH = "/tmp", "/var/tmp", "/dev/shm"
# Options that differ between the ranks and restarts of one training run.
_OF_THE_RUN = re.compile(
    r"((local|global|node)_)?rank|(local_)?world_size|resume(_from\w*)?"
    r"|(out|output|log|logging|save|checkpoint|ckpt)_?(dir|folder|path)"
)
# The distributions that Feedline's own modules call, which a pipe's objects don't show.
_CALLED_BY = {
    "feedline.vision": ("pillow", "opencv-python", "opencv-python-headless"),
    "feedline.decoding": ("pillow", "soundfile", "av"),
    "feedline.audio": ("soundfile", "soxr", "av"),
    "feedline.video": ("av",),
    "feedline.text": ("tokenizers", "transformers"),
}


class _Files:
    """The versions of files, without regard to the order in which they are met."""

    def __init__(self) -> None:
        self.named: dict[str, str] = {}
        self.others = 0

    def add(self, path: str, version: str) -> None:
        if path in self.named or len(self.named) < _NAMED_FILES:
            self.named[path] = digest(version)
        else:
            self.others += int(digest(f"{path}\0{version}"), 16)


class _LastingDescriber(Describer):
    """Takes every string for a possible path. It notes files and libraries beside the tree."""

    def __init__(self, graph: Graph, output: str, is_output: Callable[[str], bool]) -> None:
        super().__init__(graph)
        self.files = _Files()
        # By how a URL is shown, the URL with its options and signature.
        self.urls: dict[str, str] = {}
        self.listed = _remote_files(graph)
        # A file in the output folder that a source reads.
        self.own_input: str | None = None
        self._output, self._is_output = os.path.realpath(output), is_output
        self._real = lru_cache(1024)(os.path.realpath)
        self._walked: set[str] = set()
        # Names in Feedline's own objects are fields, and never folders.
        self._is_in_feedline = self._is_in_file_list = False
        # Transformers' objects have read the folder that they name, and training adds checkpoints.
        self._is_in_transformers = False
        # All that may be an attribute's name in the user's code.
        self._names: set[str] = set()
        # Values that count only once the user's code has one of their names.
        self._unless_named: list[tuple[tuple[str, ...], Any]] = []

    def describe(self, value: Any) -> Description:
        if self.listed and type(value) is str:
            self._note_url(value)
        return super().describe(value)

    def _column(self, values: list[Any], depth: int) -> str:
        for value in values if self.listed else ():
            if isinstance(value, str):
                self._note_url(str(value))
        return super()._column(values, depth)

    def _note_url(self, text: str) -> None:
        """Only a source's own files are asked for. The user's code may name any server."""
        is_wanted = not self._is_in_file_list and files.is_url(text)
        if is_wanted and (shown := files.shown(text)) in self.listed:
            self.urls[shown] = max(text, self.urls.get(shown, ""), key=len)

    def _object(self, value: Any) -> Description:
        if not self._is_in_reader:
            with self._within("_is_in_bulk"):
                for texts in named_paths.strings_in(value):
                    self._strings(texts)
        # Such a list has URLs only as they are shown, which may lead to another server.
        with self._within("_is_in_file_list", self._is_in_file_list or type(value) is FileList):
            return super()._object(value)

    def _instance(self, value: Any) -> Description:
        for path in value._sample_files() if isinstance(value, FromFiles) else ():
            if files.is_url(path):
                self.urls[files.shown(path)] = path
            else:
                self._place(path)
        with (
            self._within("_is_in_feedline", type(value).__module__.startswith("feedline.")),
            self._within("_is_in_transformers", type(value).__module__.startswith("transformers.")),
        ):
            return super()._instance(value)

    def _attribute(self, holder: Any, name: str, value: Any, is_own: bool) -> Description:
        kind = type(holder)
        if is_options(kind) and not kinds.is_foreign(kind) and _OF_THE_RUN.fullmatch(name):
            self._unless_named.append(((name,), value))
            return "of the run"
        if self._is_in_transformers and name == hugging_face.WARNINGS:
            return "of the last call"
        if self._is_in_transformers and name == "_tokenizer" and hasattr(value, "to_str"):
            fields, of_last_call = hugging_face.split_json(value)
            self._unless_named.append((("backend_tokenizer", name), of_last_call))
            return f"a tokenizer#{digest(json.dumps(fields))}"
        return super()._attribute(holder, name, value, is_own)

    def _fields_read(self) -> Iterator[tuple[str, Description]]:
        yield from super()._fields_read()
        waiting, self._unless_named = self._unless_named, []
        for names, value in waiting:
            if self.reflects() or not self._names.isdisjoint(names):
                yield names[0], self.describe(value)
            else:
                self._unless_named.append((names, value))

    def _function(self, function: Any) -> Description:
        if not kinds.is_made_by_dataclass(function):  # which names every field
            self._names.update(names_in(function.__code__))
        with self._within("_is_in_feedline", False), self._within("_is_in_transformers", False):
            return super()._function(function)

    def _string(self, text: str) -> str:
        return f"a string#{digest(text + self._place(text))}"

    def _strings(self, texts: list[str]) -> list[str]:
        # A vocabulary has words that are also names in the working folder.
        for text in dict.fromkeys(texts):
            if "/" in text or "." in text:
                self._place(text)
        return texts

    def _place(self, text: str) -> str:
        if len(text) > named_paths.LONGEST or not text.strip("./") or text.startswith(_NO_DATA):
            return ""
        if self._is_in_reader and text[0] != "/":  # it counts from the source's own root
            return ""
        path = os.path.expanduser(text) if text.startswith("~/") else text
        if self._note_path(path) or self._is_in_bulk or self._names_no_folders():
            return ""
        for each in named_paths.completions(path):
            # The output folder is missing only in the first run, and is no beginning of a path.
            if not any(map(self._is_saved, map(self._real, (path, each, os.path.dirname(each))))):
                self._note_path(each)
        return ""

    def _note_path(self, path: str) -> bool:
        """Whether it exists."""
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return False
        if stat.S_ISREG(found.st_mode):
            folder, name = os.path.split(path)
            self._note_file(self._real(folder), name, found)
        elif stat.S_ISDIR(found.st_mode) and self._may_be_read(path):
            self._walk(self._real(path))
        return True

    def _names_no_folders(self) -> bool:
        return self._is_in_reader or self._is_in_feedline or self._is_in_transformers

    def _is_saved(self, folder: str) -> bool:
        return folder == self._output or self._is_output(folder)

    def _may_be_read(self, folder: str) -> bool:
        if self._names_no_folders() or folder.rstrip("/") in _SCRATCH:
            return False
        # Vocabularies and texts have such words as "/usr".
        return not self._is_in_bulk or "/" in folder.strip("./")

    def _file(self, path: str) -> str:
        return path + super()._file(path)

    def _note_file(self, folder: str, name: str, found: os.stat_result) -> None:
        path = os.path.join(folder, name)
        if folder == self._output:
            self.own_input = path
        self.files.add(path, f"{found.st_size} {found.st_mtime_ns}")

    def _walk(self, top: str) -> None:
        """The user's code may read any file under a folder that it names."""
        waiting = [top]
        while waiting:
            folder = waiting.pop()
            is_saved = folder == self._output if folder == top else self._is_saved(folder)
            if is_saved or folder in self._walked:
                continue
            self._walked.add(folder)
            for entry in _entries(folder):
                with contextlib.suppress(OSError):  # as for a broken link
                    if entry.is_dir():
                        waiting.append(self._real(entry.path))
                    elif entry.is_file():
                        self._note_file(folder, entry.name, entry.stat())

    def _version(self, package: str) -> str:
        return ""


def _remote_files(graph: Graph) -> set[str]:
    """The sources' URLs as they are shown, but for those whose checksums are in the tree."""
    lists = (node.files for node in graph.nodes if isinstance(node, Source))
    paths: Any = (each.paths for each in lists if each and not each.checksums)
    return set(map(files.shown, filter(files.is_url, chain.from_iterable(paths))))


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        shown = (each for each in found if each.name[0] != "." and each.name != "__pycache__")
        yield from sorted(shown, key=lambda each: each.name)


def fingerprint(
    graph: Graph, output: str, is_output: Callable[[str], bool], rank: tuple[int, int] | None = None
) -> tuple[Fingerprint, str | None]:
    """The fingerprint, and a file in the folder `output` that the pipe reads, if there is one.

    `is_output` tells the folders of other saves, which don't count as part of a folder above them.
    `rank` is the rank and the world size, if a framework would give them to the user's code.
    """
    describer = _LastingDescriber(graph, output, is_output)
    operations, gap = of_pipes.described_operations(graph, describer)
    urls = list(describer.urls.values())
    if unasked := describer.listed - describer.urls.keys():
        gap = gap or f"the version of {min(unasked)} is unknown"
    # For very many files, what the source's listing has just said spares a request for each.
    ask = partial(
        _remote_version, versions.recent if len(urls) > _NAMED_FILES else versions.current
    )
    for url, version in zip(urls, threads.each(ask, urls), strict=True):
        describer.files.add(files.shown(url), version or "")
        if version is None:
            gap = gap or f"its server gives no version or time of {files.shown(url)}"
    settings = {"torch's default dtype": of_pipes.default_dtype()}
    # Code that asks for its rank may make only that rank's part of the data.
    if rank and not _RANK_CALLS.isdisjoint(describer.names_met):
        settings["the rank that the code reads"] = "{} of {}".format(*rank)
    found = {
        "operations": operations,
        "files": describer.files.named,
        "other files": digest(str(describer.files.others)),
        "libraries": _libraries(describer.modules),
        "settings": settings,
        "gap": gap,
    }
    return json.loads(json.dumps(found)), describer.own_input


def _remote_version(ask: Callable[[str], Stat], url: str) -> str | None:
    try:
        found = ask(url)
    except UnreachableError as error:
        if vars(error).get("kind") != "missing":
            raise
        return "missing"  # and so a bad sample
    return found.version and f"{found.size} {found.version}"


def _libraries(modules: set[str]) -> dict[str, str]:
    """By what is installed, since one run may have imported more than another."""
    packages = {module.partition(".")[0] for module in modules} | {"numpy"}
    names = {
        name
        for package in packages - sys.stdlib_module_names
        if is_library(package)
        for name in _distributions(package)
    }
    for own, called in _CALLED_BY.items():
        if any(module.startswith(own) for module in modules):
            names.update(called)
    found = {name: version for name in sorted(names) if (version := _installed(name))}
    return {"Python": f"{sys.version_info.major}.{sys.version_info.minor}", **found}


def _distributions(package: str) -> Sequence[str]:
    is_own_name = package == "feedline" or _installed(package)
    return [package] if is_own_name else _by_package().get(package, ())


# It reads every installed distribution's list of files.
_by_package = cache(metadata.packages_distributions)


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def change(then: Fingerprint, now: Fingerprint) -> str | None:
    """Why elements that were saved under one can't stand for the other's. None if they can."""
    if gap := now["gap"] or then.get("gap"):
        return f"the two can't be compared, since {gap}"
    if then == now:
        return None
    if then.keys() != now.keys():
        return "it was saved by another release of Feedline"
    for name in sorted(then["libraries"].keys() & now["libraries"].keys()):
        if (old := then["libraries"][name]) != (new := now["libraries"][name]):
            return f"{name} was {old} then, and is {new} now"
    old_files, new_files = then["files"], now["files"]
    for path in sorted(old_files.keys() & new_files.keys()):
        if old_files[path] != new_files[path]:
            return f"{path} has changed"
    in_operations = of_pipes.operations_difference(
        then["operations"], now["operations"], "in the folder", "here"
    )
    # Past the limit, one file more or less shifts which others are named.
    are_all_named = max(len(old_files), len(new_files)) < _NAMED_FILES
    if are_all_named and (paths := sorted(old_files.keys() ^ new_files.keys())):
        which = f"{paths[0]} is {'new' if paths[0] in new_files else 'no longer'} among its files"
        return f"{in_operations}; {which}" if in_operations else which
    if in_operations:
        return in_operations
    if old_files != new_files or then["other files"] != now["other files"]:
        return "some of its files have changed, come or gone"
    return difference(then, now, "in the folder", "here")
