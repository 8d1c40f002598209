"""Finding the files that a user names. A pattern means the same in a remote store as locally."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice

from feedline.errors import ArgumentError, DataError, UnreachableError
from feedline.progress import progress_bar
from feedline.storage import threads, urls, versions
from feedline.storage.options import StorageOptions, labelled
from feedline.storage.urls import Stat, is_http, is_url, shown

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]

MOST_FILES = 1_000_000
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?]|\[.+\]")


def located(owner: str, path: Path, options: StorageOptions = None) -> str:
    """A URL, or an absolute path, so that it means the same in every process.

    Every source begins with this or `matched`, and so sees remote files as they are now.
    """
    versions.forget()
    return _absolute(as_listed(owner, [path], options)[0])


def as_listed(owner: str, paths: Paths, options: StorageOptions = None) -> list[str]:
    """The paths and patterns as given, for a format that completes them before `matched`."""
    texts = []
    for path in paths if isinstance(paths, list | tuple) else [paths]:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"{owner} takes paths or URLs, not a {type(path).__name__}.")
        texts.append(os.fspath(path).removeprefix("file://"))
    return labelled(owner, texts, options)


def expand(owner: str, paths: Paths, options: StorageOptions = None) -> list[str]:
    """The files that these name, with `{000..127}`, `{a,b}` and globs written out."""
    return [path for path, _ in matched(owner, paths, options)]


def matched(owner: str, paths: Paths, options: StorageOptions = None) -> list[tuple[str, str]]:
    """Each file of `expand`, with the folder before its pattern's first wildcard or brace."""
    versions.forget()
    # Each pattern without its braces, and the folder before them.
    patterns: list[tuple[str, str | None]] = []
    for text in as_listed(owner, paths, options):
        brace = _BRACES.search(text)
        if not brace or (not is_url(text) and os.path.isfile(_absolute(text))):
            patterns.append((text, None))
        else:
            before = _folder_of(_absolute(f"{text[: brace.start()]}name"))
            patterns += [(each, before) for each in islice(_without_braces(text), MOST_FILES + 1)]
        _check_count(owner, len(patterns))
    if not patterns:
        raise ArgumentError(f"{owner} needs at least one file.")
    found: list[tuple[str, str]] = []
    with progress_bar(f"{owner}: listing files"):
        matches = threads.each(partial(_matches, owner), [text for text, _ in patterns])
    for (_, limit), (fixed, names) in zip(patterns, matches, strict=True):
        if limit is not None:
            fixed = "/".join(_common_start(fixed.split("/"), limit.split("/")))
        found += [(name, fixed or "/") for name in names]
    _check_count(owner, len(found))
    return found


def _check_count(owner: str, count: int) -> None:
    if count > MOST_FILES:
        raise ArgumentError(f"{owner}: the paths name more than {MOST_FILES:,} files. Name fewer.")


def _absolute(text: str) -> str:
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def _folder_of(path: str) -> str:
    return (urls.split_query(path)[0] if is_http(path) else path).rpartition("/")[0]


def _without_braces(pattern: str) -> Iterator[str]:
    """With a stack of its own, since a pattern may have more braces than Python has frames."""
    waiting = [iter([pattern])]
    while waiting:
        if (text := next(waiting[-1], None)) is None:
            waiting.pop()
        elif match := _BRACES.search(text):
            waiting.append(_with_each_choice(match))
        else:
            yield text


def _with_each_choice(match: re.Match[str]) -> Iterator[str]:
    first, last, listed = match.groups()
    numbers = () if listed else range(int(first), int(last) + 1)
    for text in listed.split(",") if listed else (str(n).zfill(len(first)) for n in numbers):
        yield match.string[: match.start()] + text + match.string[match.end() :]


def _matches(owner: str, text: str) -> tuple[str, list[str]]:
    """The fixed folder of a pattern without braces, and its files."""
    pattern = _absolute(text)
    if _names_one_file(pattern):
        return _folder_of(pattern), [pattern]
    if not is_http(pattern) and "::" in pattern.partition("://")[2]:
        raise DataError(
            f"{owner}: {shown(pattern)} names no file, and a URL into an archive takes no "
            "wildcards. Name its files with braces or a list."
        )
    fixed, segments = _split(text, pattern)
    if is_url(pattern):
        entries = _remote_matches(f"{fixed}/", segments)
        for url, stat in entries.items():
            if stat.version:
                versions.note(url, stat)
        paths = set(entries)
    else:
        names = glob.glob("/".join(segments), root_dir=f"{fixed}/", recursive=True)
        paths = set(filter(os.path.isfile, (f"{fixed}/{name}" for name in names)))
    if not paths:
        why = "is a folder" if _is_folder(pattern) else "matches no file"
        raise DataError(
            f"{owner}: {shown(pattern)} {why}. Name files, or a pattern such as 'data/*'."
        )
    return fixed, sorted(paths)


def _names_one_file(pattern: str) -> bool:
    """A URL without wildcards is taken on trust, so that naming many costs no request."""
    if is_http(pattern):
        return "*" not in urls.split_query(pattern)[0]
    if is_url(pattern) and not _WILDCARD.search(shown(pattern)):
        return not pattern.endswith("/")
    return exists(pattern)


def exists(path: str) -> bool:
    """Whether it is a file."""
    return _kind(path) == "file" if is_url(path) else os.path.isfile(path)


def _is_folder(path: str) -> bool:
    return _kind(path) == "folder" if is_url(path) else os.path.isdir(path)


def _kind(url: str) -> str | None:
    try:
        return "folder" if versions.recent(url).is_folder else "file"
    except UnreachableError as error:
        # S3 refuses to tell of a missing file to those who may not list the bucket.
        if vars(error).get("kind") in ("missing", "refused"):
            return None
        raise


def _split(text: str, pattern: str) -> tuple[str, list[str]]:
    """The fixed folder, and the names after it. `text` is the pattern as the user wrote it."""
    segments = pattern.split("/")
    count = _unwritten(text, segments)
    for segment in segments[count:-1]:
        # A folder such as "run [v2]" is taken at its name, as a file is.
        if _WILDCARD.search(segment) and (
            re.search(r"[*?]", segment) or not _is_folder("/".join(segments[: count + 1]))
        ):
            break
        count += 1
    return "/".join(segments[:count]), segments[count:]


def _unwritten(text: str, segments: list[str]) -> int:
    """How many segments can't be a pattern: a URL's host, the working or the home folder."""
    if is_url(text):
        count = 3 if is_http(text) or re.search(r"[:@]", segments[2]) else 2
    elif os.path.isabs(text):
        count = 1
    else:
        first = text.partition("/")[0]
        base = _absolute(first if os.path.expanduser(first) != first else ".")
        count = len(_common_start(base.split("/"), segments))
    return min(count, len(segments) - 1)


def _remote_matches(fixed: str, segments: list[str]) -> dict[str, Stat]:
    """As `glob` does it, a level at a time. From a `**` on, one listing has all the levels."""
    folders, found = [fixed], dict[str, Stat]()
    for number, segment in enumerate(segments):
        is_deep = segment == "**"
        is_last = is_deep or number == len(segments) - 1
        if not is_last and not _WILDCARD.search(segment):
            folders = [f"{folder}{segment}/" for folder in folders]
            continue
        listings = threads.each(partial(urls.listing, is_deep=is_deep), folders)
        found = {
            folder + name: stat
            for folder, listing in zip(folders, listings, strict=True)
            for name, stat in listing.items()
            if stat.is_folder != is_last
            and _fits(name.split("/"), segments[number:] if is_deep else [segment])
        }
        if is_last:
            break
        folders = [f"{folder}/" for folder in found]
    return found


def _fits(names: list[str], segments: list[str]) -> bool:
    if not names or not segments:
        return not names and not segments
    name, segment = names[0], segments[0]
    is_visible = not name.startswith(".") or segment.startswith(".")
    if segment != "**":
        return is_visible and fnmatchcase(name, segment) and _fits(names[1:], segments[1:])
    if _fits(names, segments[1:]):
        return True
    return is_visible and (_fits(names[1:], segments) or _fits(names[1:], segments[1:]))


def _common_start(first: list[str], second: list[str]) -> Sequence[str]:
    # `os.path.commonpath` would fold the two slashes of a URL.
    return os.path.commonprefix([first, second])  # noqa: RUF071
