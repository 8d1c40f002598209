"""Where a sample or a batch holds its data and its target, for all transforms."""

from collections.abc import Mapping
from typing import Any

from feedline.errors import AmbiguityError

# The first name of each, which is an `Example`'s, is taken whatever else the sample holds.
DATA_NAMES = "data", "image", "images", "img", "pixel_values", "video", "audio"
TARGET_NAMES = "target", "targets", "label", "labels", "cls"
# For `isinstance`, which takes several times as long over the abstract class as over `dict`.
MAPPINGS = dict, Mapping


def data_key(sample: Any, owner: Any) -> int | str | None:
    """The key or position of the data, or None if there is none. Errors name `owner`'s class."""
    return _key(sample, owner, DATA_NAMES, 0)


def target_key(sample: Any, owner: Any) -> int | str | None:
    """The key or position of the target, or None if there is none."""
    return _key(sample, owner, TARGET_NAMES, 1)


def _key(sample: Any, owner: Any, names: tuple[str, ...], position: int) -> int | str | None:
    if isinstance(sample, (tuple, list)):  # a union would be built each time
        return position if position < len(sample) else None
    if not isinstance(sample, MAPPINGS):
        return None
    if names[0] in sample:
        return names[0]
    found = [name for name in names if name in sample]
    if len(found) > 1:
        raise AmbiguityError(
            f"{type(owner).__name__} can't tell which of the fields {found} is the {names[0]}. "
            f'Name the fields to change with input_col, or call that one "{names[0]}".'
        )
    return found[0] if found else None
