"""Each pinned release's states finish their epoch as they would have: see stored/README.md."""

from functools import partial

import pinned_files
import pytest
from pinned_pipes import CHANGED, CORRECTED, LOADERS, REGAINED, own_operations
from pinned_streams import END, SEED, follow, follow_with_restarts, stored, up_to_end

import feedline as fl

LATEST, FORMAT_2 = "0.2.0", "0.1.0-d691a21"
PIPES, DROP_IN = stored("pipes"), stored("drop-in")
EXACT = [n for n in PIPES if n.startswith(LATEST) or n.partition("/")[2] not in REGAINED]
WITH_WORKERS = [
    "written/filter, shuffle",
    "nested/language model",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in (
            "indexed/global draws",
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pinned_files.write(path := tmp_path_factory.mktemp("pinned"))
    with own_operations():
        yield path


def case_of(name):
    return name.partition("/")[2]


def is_corrected(name):
    return name.startswith("0.1.0") and case_of(name) in CORRECTED


def maker(build, folder, ranks, workers=0):
    return partial(build, folder, workers=workers, seed=SEED, rank=ranks[0], world_size=ranks[1])


def slow_unless(is_quick, *values, **options):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow, **options)


def check_resume(make, run, resume, restarts=False, today=None):
    """The rest of the epoch is the stored one. With `today`, the next is that stream's."""
    entries, at, count = run["stream"].split(), resume["at"], resume["count"]
    epoch, has_begun = entries[:at].count(END), at and entries[at - 1] != END
    expected = up_to_end(entries[at : at + count]) if has_begun else []
    if today and (not has_begun or END in expected):
        ends = [0, *(place + 1 for place, entry in enumerate(today) if entry == END)]
        expected += today[ends[epoch + bool(has_begun)] :][:2]
    arguments = make, len(expected), resume["state"], epoch
    found = follow_with_restarts(*arguments) if restarts else follow(*arguments)[0]
    assert found == expected, f"after the state at {at}"


def check_run(make, run, today):
    for number, resume in enumerate(run["resumes"]):
        # Two states from within the first epoch go on to its end, and so through all that was held.
        count = resume["count"] if number in (2, 3) else min(resume["count"], 4)
        check_resume(make, run, {**resume, "count": count}, today=today)
    # Saves on the epoch's last batch, and after it.
    check_resume(make, run, run["resumes"][-4:][0], restarts=True, today=today)


def late_in_first_epoch(run):
    last = len(up_to_end(run["stream"].split())) - 1
    return [resume for resume in run["resumes"][:4] if resume["at"] <= last][-1]


def test_every_release_is_pinned():
    assert {"0.1.0/nested/six deep", f"{FORMAT_2}/remixed/shards"} <= PIPES.keys()
    assert f"{LATEST}/windows/streamed" in PIPES
    assert {f"{release}/shuffled" for release in ("0.1.0", FORMAT_2, LATEST)} <= DROP_IN.keys()


@pytest.mark.parametrize("name", [slow_unless(name.startswith(LATEST), name) for name in EXACT])
def test_a_stored_state_is_followed_by_the_stored_batches(name, folder):
    run = PIPES[name][-1]
    make = maker(LOADERS[case_of(name)], folder, run["ranks"])
    check_resume(make, run, late_in_first_epoch(run), restarts=name.startswith("0.1.0/"))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_every_stored_state_finishes_its_epoch_and_goes_on_in_todays_order(name, folder):
    for run in PIPES[name]:
        make, then = maker(LOADERS[case_of(name)], folder, run["ranks"]), run["stream"].split()
        today, _ = follow(make, len(then) + 6 * (END in then))
        if run["ranks"] == [0, 1]:
            assert (today[: len(then)] != then) == is_corrected(name)
        check_run(make, run, today)


@pytest.mark.parametrize("case", sorted(REGAINED))
def test_a_source_that_has_regained_rows_goes_on_from_the_same_count(case, folder):
    run = PIPES[f"{FORMAT_2}/{case}"][0]
    make, resume = maker(LOADERS[case], folder, run["ranks"]), run["resumes"][1]
    with pytest.warns(fl.FeedlineWarning, match="goes on from the same count") as said:
        found, state = follow(make, 1, resume["state"])
    assert len(said) == 1
    assert found == follow(make, 2)[0][1:] or "held" in case
    assert len(follow(make, 1, state)[0]) == 1


def has_other_ranks(name):
    return any(resume.get("on other ranks") for run in PIPES[name] for resume in run["resumes"])


def is_within_epoch(run, resume):
    return 0 < resume["at"] < len(up_to_end(run["stream"].split()))


@pytest.mark.parametrize(
    "name",
    [
        slow_unless(name.startswith(LATEST) and case_of(name) in CHANGED, name)
        for name in filter(has_other_ranks, EXACT)
    ],
)
def test_a_stored_state_loads_on_another_world_size(name, folder):
    for run in PIPES[name]:
        for resume in filter(partial(is_within_epoch, run), run["resumes"]):
            for ranks, text in resume.get("on other ranks", ()):
                make = maker(LOADERS[case_of(name)], folder, ranks)
                found, _ = follow(make, len(expected := up_to_end(text.split())), resume["state"])
                assert found == expected, f"from {run['ranks']} at {resume['at']} to {ranks}"


@pytest.mark.parametrize("name", [name for name in PIPES if case_of(name) in CHANGED])
def test_a_stored_state_loads_with_another_batch_size_or_pipe(name, folder):
    build, options = CHANGED[case_of(name)]
    for run in PIPES[name]:
        for resume in filter(lambda resume: "changed" in resume, run["resumes"]):
            make = maker(build, folder, run["ranks"])
            expected = up_to_end(resume["changed"].split())
            assert follow(make, len(expected), resume["state"], **options)[0] == expected


@pytest.mark.parametrize("case", WITH_WORKERS)
def test_workers_finish_the_epoch_too_and_go_on_in_todays_order(case, folder):
    run = PIPES[f"{FORMAT_2}/{case}"][-1]
    today, _ = follow(maker(LOADERS[case], folder, run["ranks"]), len(run["stream"].split()))
    make = maker(LOADERS[case], folder, run["ranks"], workers=2)
    check_resume(make, run, late_in_first_epoch(run), today=today)


def drop_in_maker(name, workers):
    import pinned_drop_in  # it imports torch

    return partial(pinned_drop_in.loader_of, case_of(name), workers)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        slow_unless(
            name.startswith(LATEST) and not run["workers"],
            name,
            run,
            id=f"{name}, {run['workers']} workers",
        )
        for name, runs in DROP_IN.items()
        for run in runs
    ],
)
def test_the_drop_in_gives_the_stored_batches(name, run):
    make, stream = drop_in_maker(name, run["workers"]), run["stream"].split()
    assert follow(make, len(stream))[0] == stream
    check_run(make, run, stream)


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
