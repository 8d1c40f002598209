"""The errors that every layer may raise, and the one place that takes secrets out of messages."""

import contextlib
import re
import sys
from collections.abc import Mapping
from typing import Any


def _credentials(character: str) -> str:
    """A pattern for all between a URL's scheme and its host, made of such characters."""
    # Each search ends at the next URL, or a text of many would take quadratic time.
    anything = rf"(?:(?!:/(?(one_slash)|/)){character})"
    before_query = rf"(?:(?!\?[\w-]+=){anything})"
    # A URL that is only a host may end a string of a list or a dict.
    name = rf"""(?!['"][,:)\]}}]){character}"""
    host = r"(?:(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\w:.]+\])(?::\d+)?|[\w-]+:\d+)(?![^/?#\s'\"])"
    # A password may hold a bare / or @, and a path may hold an @. So a password ends at the first @
    # that a sure host follows, or else at the last. `pathlib` leaves a URL one slash of its two.
    password = rf"""(?:(?<=://) | (?P<one_slash>(?<=\w:/)(?!/)))
        (?:(?![/:?\#\[]){name})*+ : (?!:[\w+]+:|\d+(?:[/?\#,'"]|$))
        (?:{before_query}*?@(?={host}) | {before_query}*@ | {anything}*?@)"""
    # What stands alone before the host is a token, or in Azure a container's name.
    token = rf"(?<=://)(?<!abfs://)(?<!abfss://)(?<!\baz://) (?:(?![/?\#]){name})+@"
    # An archive's URL begins with the name of a member.
    return rf"(?<=/)(?<!\bzip://)(?<!\btar://) (?:{password} | {token})"


# A URL within another's path is percent-quoted.
_QUOTED = r"""
    (?<=%3A%2F%2F) (?:(?!%2F)[^\s/])+%40
    | %3F (?=(?:(?!%3F)[\w%.~-])*?(?:sig|signature|token|key)(?:%3D|=)) [\w%.~=&+-]*(?<!\.)
"""
_QUERY = r"""(?:[^\s'"<>]*[^\s'"<>.,:;)\]])?"""
# Each is applied to what the one before has left. A match is removed, but for its first group.
_IN_URL = (
    rf"(?sx)() {_credentials('.')}",
    rf"(?ix)() (?:{_QUOTED})",
    # Elsewhere than in HTTP, a question mark may be part of a name or a pattern.
    r"(?is)(https?://[^?]*+)\?.*",
    r"(?s)()\?[\w-]+=.*",
)
_IN_TEXT = (
    r"(?x)() " + _credentials(r"\S"),
    rf"(?ix)() (?:{_QUOTED})",
    rf"""(?i)(https?://[^\s?'"]{{0,1000}}+)\?{_QUERY}""",
    # Some libraries name a request's path without its scheme, or a token without its path.
    rf"(?i)()(?:\?[\w-]++|[&;](?:sig|accountkey|[\w-]{{0,30}}(?:signature|token|credential)))={_QUERY}",
    r"""(?i)((?:authorization|cookie)['"]: b?['"])[^'"]*""",
    # HTTP clients take a password for a port, and say that it is no number.
    r"((?:nonnumeric port:|cast to integer value as) ')[^']*",
    r"(')[^'\s]+(?=' is not a valid host or port)",
    # What reprlib leaves of a URL: its two ends.
    r"(://)[^\s']{0,8}\.\.\.[^\s']{13}(?=')",
)
_BAD_PORT = r"nonnumeric port|cast to integer value|port can't be converted"
# Built-in errors make their text of these, and not of `args`.
_TEXT_FIELDS = "filename", "filename2", "strerror", "msg", "text"
# A shorter value would be found in ordinary words and numbers.
_SHORTEST_SECRET = 6
_known_secrets: set[str] = set()


def keep_secret(value: Any) -> None:
    """From now on, this process's messages show none of the strings in `value`, at any depth."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            keep_secret(part)
    elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        _known_secrets.update((value, repr(value)[1:-1]))


def public_url(url: str) -> str:
    """A URL, or fsspec's chain of them, without credentials and query."""
    return _without(_IN_URL, url) if any(mark in url for mark in "@?%") else str(url)


def scrubbed(text: str) -> str:
    """The text without the credentials and the query of any URL in it."""
    text = _without(_IN_TEXT, text)
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _without(patterns: tuple[str, ...], text: str) -> str:
    for pattern in patterns:
        text = re.sub(pattern, r"\1", text)
    return text


def chain_of(error: BaseException | None) -> list[BaseException]:
    """The error, and all that led to it or that it holds."""
    found, waiting = dict[int, BaseException](), list[Any]([error])
    while waiting:
        if isinstance(each := waiting.pop(), BaseException) and id(each) not in found:
            found[id(each)] = each
            members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            waiting += [each.__cause__, each.__context__, *members]
    return list(found.values())


def scrub(error: BaseException | None) -> None:
    """Take the secrets out of an error's whole chain, in place, so that types and frames stay."""
    for each in reversed(chain_of(error)):
        with contextlib.suppress(Exception):  # a class may be frozen, or fail to print itself
            _scrub_one(each)
            if type(each.__context__) is ValueError and re.search(_BAD_PORT, str(each)):
                each.__context__.args = ("the port is no number",)  # `int` had quoted it


def _scrub_one(error: BaseException) -> None:
    def shows_secret() -> bool:
        return any(scrubbed(text) != text for text in (str(error), repr(error)))

    if notes := getattr(error, "__notes__", None):
        notes[:] = map(_scrubbed_value, notes)
    if not shows_secret():
        return
    BaseException.__setattr__(error, "args", tuple(map(_scrubbed_value, error.args)))
    for name in (*_TEXT_FIELDS, *vars(error)):
        if isinstance(value := getattr(error, name, None), str) and shows_secret():
            with contextlib.suppress(AttributeError):
                BaseException.__setattr__(error, name, scrubbed(value))
    if shows_secret():  # it prints objects of its own, as aiohttp's errors print their requests
        kind, text, shown = type(error), scrubbed(str(error)), scrubbed(repr(error))
        members = {"__str__": lambda _: text, "__repr__": lambda _: shown, "__slots__": ()}
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        BaseException.__setattr__(error, "__class__", type(kind.__name__, (kind,), members | names))


def _scrubbed_value(value: Any) -> Any:
    text = value if isinstance(value, str) else repr(value)
    return value if (clean := scrubbed(text)) == text else clean


class _Scrubbed(Exception):
    """Cleans its own text, and the error being handled, which a traceback will print with it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*map(_scrubbed_value, args))
        scrub(sys.exception())


class FeedlineError(_Scrubbed):
    """The base of all errors that Feedline raises. Its message hides passwords and tokens.

    Examples:
        >>> try:
        ...     fl.source([1]).batch(0)
        ... except fl.FeedlineError as error:
        ...     print(type(error).__name__)
        ArgumentError
    """


class ServiceError(FeedlineError):
    """The coordinator or its workers can't be reached, or can't run the job.

    Examples:
        >>> loader = fl.Loader(fl.source([1]), workers=0)
        >>> try:
        ...     batches = list(loader)
        ... except fl.ServiceError:
        ...     state = loader.state_dict()  # it needs no service, and resumes at the next batch
    """


class ProtocolError(FeedlineError):
    """A peer sent something that this version of Feedline can't read."""


class FeedlineWarning(_Scrubbed, UserWarning):
    """The loader works, but probably not as its user intends.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", fl.FeedlineWarning)  # as in a test
        ...     list(fl.Loader(fl.source([1]), workers=0))
        [1]
    """
