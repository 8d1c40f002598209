"""The photographs, one file each, when every read waits."""

from functools import partial

from benchmarks import workload
from benchmarks.agreement import check_agreement
from benchmarks.isolation import in_fresh_process
from benchmarks.photo_recipe import TOLERANCE
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios
from benchmarks.slow import loaders
from benchmarks.slow.object_server import serving
from benchmarks.slow.reads import DELAY_SECONDS
from benchmarks.timing import Measurement, cpu_seconds, measure
from benchmarks.workload import Contender, Workload
from benchmarks.workloads.photos import open_feedline

_SECONDS, _DELAY = 3, f"{DELAY_SECONDS * 1e3:.0f} ms"


def _timed(contender: Contender, setup: Setup) -> Measurement:
    photos = workload.Setup(None, setup.photo_folder)
    return in_fresh_process(measure, contender, photos, _SECONDS, 0)


def _check(name: str, contenders: list[Contender], setup: Setup) -> None:
    """Each may be `TOLERANCE` from torchvision's pixels, and so twice that from another."""
    job = Workload(name, "", contenders[0], tuple(contenders[1:]), pixel_tolerance=2 * TOLERANCE)
    check_agreement(job, workload.Setup(None, setup.photo_folder))


def _figures(contender: Contender, rounds: list[Measurement]) -> tuple[Figure, Figure]:
    speeds = [each.samples_a_second for each in rounds]
    return (
        Figure(f"Samples/s, {contender.name}", speeds, speed_of=contender.name),
        Figure("  its CPU µs a sample", [each.cpu_a_sample * 1e6 for each in rounds]),
    )


def _measure_mount(setup: Setup) -> list[Figure]:
    contenders = [
        Contender("Feedline, mount", partial(loaders.on_mount, DELAY_SECONDS, open_feedline)),
        Contender("SPDL, mount", partial(loaders.on_mount, DELAY_SECONDS, loaders.spdl_files)),
        # With the hook too, which costs a little at every audited call.
        Contender("Feedline, local", partial(loaders.on_mount, 0, open_feedline)),
    ]
    _check("photos-mount", contenders[:2], setup)
    results = setup.in_turns({c.name: partial(_timed, c, setup) for c in contenders})
    ours, spdl, local = map(_figures, contenders, results)
    share = ratios(ours[0].rounds, local[0].rounds)
    local = local[0]._replace(speed_of=None), local[1]  # a yardstick, and no peer
    return [*ours, *spdl, *local, Figure("Feedline, mount over local", share, at_least=0.9)]


def _measure_store(scheme: str, setup: Setup) -> list[Figure]:
    openers = {"Feedline": loaders.feedline_objects, "SPDL": loaders.spdl_objects}
    if scheme == "s3":  # LitData has no client for plain HTTP
        openers["LitData"] = loaders.litdata_objects
    with serving(setup.photo_folder) as server:

        def timed(contender: Contender) -> tuple[Measurement, float]:
            cpu, requests = cpu_seconds([server.process]), server.requests.value
            measured = _timed(contender, setup)
            cpu, requests = cpu_seconds([server.process]) - cpu, server.requests.value - requests
            return measured, cpu / requests * 1e6

        contenders = [
            Contender(name, partial(loaders.in_store, server.url, scheme, opener))
            for name, opener in openers.items()
        ]
        _check(f"photos-{scheme}", contenders, setup)
        results = setup.in_turns({c.name: partial(timed, c) for c in contenders})
    figures, speeds = [], []
    for contender, rounds in zip(contenders, results, strict=True):
        measured, server_cpu = zip(*rounds, strict=True)
        speed, cpu = _figures(contender, list(measured))
        figures += [speed, cpu, Figure("  the server's CPU µs a request", server_cpu)]
        speeds.append(speed.rounds)
    lead = ratios(speeds[0], [max(peers) for peers in zip(*speeds[1:], strict=True)])
    return [*figures, Figure("Feedline over the fastest peer", lead, at_least=1.25)]


MOUNT = Benchmark("photos-mount", f"photos from a mount, {_DELAY} a file", _measure_mount)
HTTP, S3 = (
    Benchmark(
        f"photos-{scheme}",
        f"photos, one object each, from {scheme.upper()} on loopback, {_DELAY} a request",
        partial(_measure_store, scheme),
    )
    for scheme in ("http", "s3")
)
