"""Deciding whether a loader that was given no `share` meets its host's other ranks, and where.

The workers of a shared job have one rank's code, data and environment. Nobody has asked for that,
so the job's name holds all of those, and a loader that can't be sure of them has no name.
"""

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.fingerprint.descriptions import Describer
from feedline.fingerprint.digests import Description, digest
from feedline.graph.graph import Graph
from feedline.ops.cache import Cache
from feedline.plan.plan import Plan
from feedline.protocol import system
from feedline.service.shared import launcher_run
from feedline.workers import import_path, module_state, variables
from feedline.workers.inheritance import Inheritance
from feedline.workers.own_code import is_library
from feedline.workers.reach import SCALARS, Reach

_log = logging.getLogger("feedline")
# The variables that launchers, shells and experiment trackers set apart for each rank. All others
# must be equal.
_OF_ONE_RANK = re.compile(
    r"(\w+_)?RANK|(SLURM|PMI|PMIX|OMPI|MPI|MV2|HYDRA|RAY)_\w*|\w+_VISIBLE_DEVICES"
    r"|TORCHELASTIC_ERROR_FILE|(TRITON|TORCHINDUCTOR)_CACHE_DIR|PL_GLOBAL_SEED|SHLVL|_"
    r"|_?(WANDB|MLFLOW|COMET|CLEARML|NEPTUNE)_\w+"
)
_VARIABLE = re.compile(r"\w+")
# Attributes and modules through which code learns its rank, or takes that rank's device.
_RANK_NAMES = frozenset(
    {"get_rank", "get_node_local_rank", "process_index", "distributed", "cuda", "getppid"}
    | {"argv", "parse_args", "parse_known_args", "environb", "getenvb", "system", "popen"}
)
# A library's code isn't read, so it may ask for the rank unseen. These don't while they make
# samples. Other programs and C functions are unseen too, and multiprocessing's finalizers are due
# when one loader closes.
_PLAIN_LIBRARIES = frozenset(
    {"feedline", "numpy", "pyarrow", "pandas", "polars", "scipy", "sklearn", "h5py", "zarr"}
    | {"torch", "torchvision", "torchaudio", "PIL", "cv2", "skimage", "albumentations", "av"}
    | {"transformers", "tokenizers", "fastokens", "tiktoken", "sentencepiece", "datasets"}
    | {"soundfile", "librosa", "regex", "ftfy", "orjson", "msgpack", "yaml", "zstandard"}
    | {"cloudpickle", "dateutil", "pytz", "jinja2", "fsspec"}
    | (sys.stdlib_module_names - {"subprocess", "ctypes", "_ctypes", "multiprocessing"})
)

# How many jobs each rank of this process has opened, by all else that is in their names.
_opened = Counter[tuple[int, str]]()


def has_ranks_beside(plan: Plan) -> bool:
    """Whether a launcher has put other ranks on this host."""
    return plan.settings.world_size > 1 and bool(launcher_run()) and system.local_ranks() > 1


def job_name(plan: Plan, circumstances: object) -> str:
    """The name of the job to join, or "" for a job of the loader's own.

    Loaders meet only if the `repr` of their `circumstances` is equal too.
    """
    if not has_ranks_beside(plan) or not _repeats_work(plan):
        return ""
    describer = _WaryDescriber(plan.graph)
    try:
        operations = [describer.operation(node).digest for node in plan.graph.nodes]
        doubt = next(describer.doubts(), None)
        known = operations, plan.settings.timeout, _process_state(plan.graph), circumstances
    except Exception as error:
        doubt = f"something that can't be compared ({error!r})"
    if doubt:
        _log.debug("This loader shares no job, since its pipe reaches %s.", doubt)
        return ""
    # A rank's later job never joins an earlier one that another rank has yet to close. Its workers
    # and its steps may be from before a change that no description shows, as of a file's contents.
    _opened[key := (plan.settings.rank, digest(repr((launcher_run(), known))))] += 1
    return digest(f"{key[1]} {_opened[key]}")[:16]


def _repeats_work(plan: Plan) -> bool:
    nodes = plan.graph.nodes
    if plan.graph.output.sharded or any(node.runs_in_trainer for node in nodes):
        return False
    return plan.stream is not None or any(isinstance(node, Cache) for node in nodes)


def _process_state(graph: Graph) -> object:
    """What workers take from their trainer beside the pipe."""
    environment = {name: text for name, text in os.environ.items() if not _is_of_one_rank(name)}
    settings = {module: dict(values) for module, values in module_state.current_settings().items()}
    del settings["sys"]["argv"]  # some launchers put the rank there
    settings.pop("decimal", None)  # its pickle changes with ordinary work
    of_libraries = {
        str(variable): value
        for variable, value in variables.read_by(Reach(graph.nodes), set())
        if type(value) in SCALARS and is_library(variable.module)
    }
    found: list[dict[str, Any]] = [environment, settings, of_libraries]
    return [sorted(each.items()) for each in found], os.getcwd(), import_path.folders()


def _is_of_one_rank(variable: str) -> bool:
    return bool(_OF_ONE_RANK.fullmatch(variable))


class _WaryDescriber(Describer):
    """Also notes what may differ between two processes whose descriptions are equal."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._inheritance = Inheritance(for_own_workers=True)

    def doubts(self) -> Iterator[str]:
        yield from self.gaps
        for package in sorted(self.packages - _PLAIN_LIBRARIES):
            if is_library(package):
                yield f"the library {package}"
        names = {part for name in self.names_met | self.modules for part in name.split(".")}
        yield from sorted(names & _RANK_NAMES)
        yield from (word for word in self._words if word.startswith("cuda"))
        if not names.isdisjoint(("environ", "getenv", "expandvars")):
            parts = {part for word in self._words for part in _VARIABLE.findall(word.upper())}
            yield from filter(_is_of_one_rank, parts - {"_"})
        if getattr(sys.modules.get("fsspec.config"), "conf", None):
            yield "fsspec's settings, which only a loader's own workers get"

    def _string(self, text: str) -> str:
        if text.startswith("cuda") or _is_of_one_rank(text):  # also within a constant tuple
            self._words.add(text)
        return super()._string(text)

    def _import(self, name: str, names: Sequence[str]) -> Description:
        description = super()._import(name, names)
        if isinstance(description, str) and description.startswith("source#"):
            self._gap(f"the module {name}, which only the workers import")
        return description

    def _object(self, value: Any) -> Description:
        if type(value).__module__ == "_thread" or self._inheritance.holds_shared_memory(value):
            return self._gap(f"a {type(value).__name__} that threads or processes share")
        return super()._object(value)

    def _tensor(self, tensor: Any) -> Description:
        return super()._tensor(tensor) if tensor.is_cpu else self._gap("a tensor on a device")

    def _array(self, array: Any) -> Description:
        if self._inheritance.holds_shared_memory(array):
            return self._gap("an array in shared memory")
        return super()._array(array)
