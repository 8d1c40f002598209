"""Stores the states, batches and interface of the installed Feedline: see stored/README.md."""

import argparse
import json
import lzma
import os
import tempfile
import warnings
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pinned_drop_in
import pinned_files
import pinned_interface
from pinned_pipes import CHANGED, LOADERS, own_operations
from pinned_streams import END, FOLDER, SEED, follow, follow_with_restarts, saved, stream

import feedline as fl

# An endless stream is cut here.
LONGEST_EPOCH = 100
STEPS_IN_NEXT_EPOCH = 2
# The rank and world size that save, and those that load their states too.
RANKS = {(0, 1): [(1, 2)], (1, 2): [(0, 1), (2, 3)]}


def whole_stream(make):
    """Two epochs and the start of the third, with the state before each entry."""
    entries, states = [], []
    with closing(make()) as loader:
        source = stream(loader)
        while entries[:-STEPS_IN_NEXT_EPOCH].count(END) < 2:
            if END not in entries and len(entries) > LONGEST_EPOCH:
                return entries[:40], states[:40]
            states.append(saved(loader))
            entries.append(next(source))
    return entries, states


def positions(entries):
    """At the start, on the way, before and on the last batch, after the loop, in the next epoch."""
    if END not in entries:
        return [0, 1, 13, 30]
    steps = entries.index(END)
    chosen = {0, 1, steps // 3, 2 * steps // 3, steps - 1, steps, steps + 1, steps + 1 + steps // 2}
    return sorted(chosen)


def rest_of_epoch(entries):
    return entries[: entries.index(END) + 1 + STEPS_IN_NEXT_EPOCH] if END in entries else entries


def run_of(make, label):
    entries, states = whole_stream(make)
    resumes = []
    for at in positions(entries):
        epoch, expected = entries[:at].count(END), rest_of_epoch(entries[at:])
        arguments = make, len(expected), states[at], epoch
        # A wrong resume must not become a promise.
        if not follow(*arguments)[0] == follow_with_restarts(*arguments) == expected:
            print(f"Left out, since its resume differs from the unbroken run: {label} at {at}")
            continue
        resumes.append({"at": at, "count": len(expected), "state": states[at]})
    return {"stream": " ".join(entries), "resumes": resumes}


def elsewhere(make, resume, **options):
    entries, _ = follow(make, resume["count"], resume["state"], **options)
    return " ".join(rest_of_epoch(entries))


def runs_of(name, folder):
    def maker(rank, world_size, build=LOADERS[name]):
        return partial(build, folder, workers=0, seed=SEED, rank=rank, world_size=world_size)

    for ranks, others in RANKS.items():
        try:
            run = run_of(maker(*ranks), f"{name}, {ranks}")
        except fl.SampleError:
            print(f"Left out, since bad samples raise on several ranks: {name}, {ranks}")
            assert ranks[1] > 1
            continue
        for resume in run["resumes"][2:5]:
            resume["on other ranks"] = []
            for other in others:
                # Some orders depend on the world size, and some bad samples raise on several ranks.
                with suppress(fl.StateError, fl.SampleError):
                    resume["on other ranks"].append([other, elsewhere(maker(*other), resume)])
            if name in CHANGED:
                build, options = CHANGED[name]
                resume["changed"] = elsewhere(maker(*ranks, build), resume, **options)
        yield {"ranks": ranks, **run}


def pipes():
    with tempfile.TemporaryDirectory() as folder, own_operations():
        pinned_files.write(Path(folder))
        return {name: list(runs_of(name, Path(folder))) for name in LOADERS}


def drop_in():
    return {
        name: [
            {"workers": n, **run_of(partial(pinned_drop_in.loader_of, name, n), f"{name}, {n}")}
            for n in ([2] if name in pinned_drop_in.WITH_WORKERS_ONLY else [0, 2])
        ]
        for name in pinned_drop_in.LOADERS
    }


def interface():
    return {part: pinned_interface.described(part) for part in pinned_interface.PARTS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    folder = FOLDER / parser.parse_args().version
    if folder.exists():
        parser.error(f"{folder} exists. A pinned release never changes: name another version.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore", fl.FeedlineWarning)
    print(f"Pinning {Path(fl.__file__).resolve().parent}")
    contents = {"interface": interface(), "pipes": pipes(), "drop-in": drop_in()}
    folder.mkdir()
    for kind, content in contents.items():
        text = json.dumps(content, separators=(",", ":"))
        (folder / f"{kind}.json.xz").write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    main()
