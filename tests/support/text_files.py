"""Helpers for the tests of the text formats."""

import json

import feedline as fl


def saved(folder, data, name="data"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / name


def json_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def skipping(pipe, workers=0):
    """The good samples, and the messages of the bad ones."""
    with fl.Loader(pipe, workers=workers, on_error="skip") as loader:
        return list(loader), [error.message for error in loader.errors]
