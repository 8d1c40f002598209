"""Each pinned release's batches still come, and its states still load: see stored/README.md.

No test compares a new state with a stored one, so the format is free to change.
"""

from functools import partial

import pinned_files
import pytest
from pinned_pipes import CHANGED, LOADERS, own_operations
from pinned_streams import END, SEED, follow, follow_with_restarts, stored

PIPES, DROP_IN = stored("pipes"), stored("drop-in")
WITH_WORKERS = [
    "indexed/global draws",
    "nested/language model",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in (
            "indexed/cache",
            "streamed/iterable, mapped",
            "streamed/custom element",
            "nested/six deep",
            "frames/shuffle",
            "skip/flat_map",
            "files/Parquet, held",
        )
    ),
]

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pinned_files.write(path := tmp_path_factory.mktemp("pinned"))
    with own_operations():
        yield path


def case_of(name):
    return name.partition("/")[2]


def maker(build, folder, ranks, workers=0):
    return partial(build, folder, workers=workers, seed=SEED, rank=ranks[0], world_size=ranks[1])


def check_stream(make, run):
    expected = run["stream"].split()
    assert follow(make, len(expected))[0] == expected


def check_resume(make, run, resume, restarts=False):
    entries, at, count = run["stream"].split(), resume["at"], resume["count"]
    arguments = make, count, resume["state"], entries[:at].count(END)
    found = follow_with_restarts(*arguments) if restarts else follow(*arguments)[0]
    assert found == entries[at : at + count], f"after the state at {at}"


def check_run(make, run):
    check_stream(make, run)
    for number, resume in enumerate(run["resumes"]):
        # Two states from within the first epoch go on to its end, and so through all that was held.
        count = resume["count"] if number in (2, 3) else min(resume["count"], 4)
        check_resume(make, run, {**resume, "count": count})
    # Saves on the epoch's last batch, and after it.
    check_resume(make, run, run["resumes"][-4], restarts=True)


def late_in_first_epoch(run):
    return run["resumes"][3]


def test_the_first_release_is_pinned():
    assert "0.1.0/nested/six deep" in PIPES
    assert "0.1.0/shuffled" in DROP_IN


@pytest.mark.parametrize("name", PIPES)
def test_a_stored_state_is_followed_by_the_stored_batches(name, folder):
    run = PIPES[name][-1]
    make = maker(LOADERS[case_of(name)], folder, run["ranks"])
    check_resume(make, run, late_in_first_epoch(run), restarts=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPES)
def test_whole_streams_and_all_stored_states_give_the_stored_batches(name, folder):
    for run in PIPES[name]:
        check_run(maker(LOADERS[case_of(name)], folder, run["ranks"]), run)


def has_other_ranks(name):
    return any(resume.get("on other ranks") for run in PIPES[name] for resume in run["resumes"])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if case_of(name) in CHANGED else pytest.mark.slow)
        for name in filter(has_other_ranks, PIPES)
    ],
)
def test_a_stored_state_loads_on_another_world_size(name, folder):
    for run in PIPES[name]:
        for resume in run["resumes"]:
            for ranks, text in resume.get("on other ranks", ()):
                make, expected = maker(LOADERS[case_of(name)], folder, ranks), text.split()
                found, _ = follow(make, len(expected), resume["state"])
                assert found == expected, f"from {run['ranks']} at {resume['at']} to {ranks}"


@pytest.mark.parametrize("name", [name for name in PIPES if case_of(name) in CHANGED])
def test_a_stored_state_loads_with_another_batch_size_or_pipe(name, folder):
    build, options = CHANGED[case_of(name)]
    for run in PIPES[name]:
        for resume in filter(lambda resume: "changed" in resume, run["resumes"]):
            make, expected = maker(build, folder, run["ranks"]), resume["changed"].split()
            assert follow(make, len(expected), resume["state"], **options)[0] == expected


@pytest.mark.parametrize("case", WITH_WORKERS)
def test_workers_give_the_stored_batches_too(case, folder):
    run = PIPES[f"0.1.0/{case}"][-1]
    make = maker(LOADERS[case], folder, run["ranks"], workers=2)
    check_resume(make, run, late_in_first_epoch(run))


def drop_in_maker(name, workers):
    import pinned_drop_in  # it imports torch

    return partial(pinned_drop_in.loader_of, case_of(name), workers)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        pytest.param(
            name,
            run,
            id=f"{name}, {run['workers']} workers",
            marks=pytest.mark.slow if run["workers"] else (),
        )
        for name, runs in DROP_IN.items()
        for run in runs
    ],
)
def test_the_drop_in_gives_the_stored_batches(name, run):
    check_run(drop_in_maker(name, run["workers"]), run)


@pytest.mark.parametrize(
    ("case", "then", "now"), [("shuffled", 2, 0), ("shuffled", 0, 2), ("iterable", 2, 1)]
)
def test_a_stored_state_of_the_drop_in_loads_on_other_workers(case, then, now):
    name = f"0.1.0/{case}"
    (run,) = (run for run in DROP_IN[name] if run["workers"] == then)
    resume = late_in_first_epoch(run)
    # The next epoch's order depends on the number of workers, as it does in torch.
    count = run["stream"].split().index(END) + 1 - resume["at"]
    check_resume(drop_in_maker(name, now), run, {**resume, "count": count})
