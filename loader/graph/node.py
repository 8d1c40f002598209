"""What every operation in the graph declares and does."""

import copy
import enum
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from feedline.errors import ArgumentError
from feedline.graph.origins import BatchOrigin, OriginCode, Origins, as_origins, codes_in
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows

if TYPE_CHECKING:
    from feedline.graph.contexts import EpochContext, TaskContext
    from feedline.graph.origins import OriginCodes
    from feedline.protocol.slots import Store

# The size of what never ends.
ENDLESS = 1 << 62
# The number of an expansion's output, where it isn't known.
UNKNOWN = -1
MAX_DEPTH = 4000
# Reading a node reads its input, so each level of the graph takes up to this many Python frames.
_FRAMES_A_LEVEL = 12
_DEFAULT_RECURSION_LIMIT = 1000
# Each output of a larger batch would carry more origins than data.
_MOST_SHARED_ORIGINS = 64


class OpKind(enum.Enum):
    """How an operation relates its outputs to its inputs, which decides where it can run."""

    SOURCE = "source"
    # One output for each input.
    ONE_TO_ONE = "one-to-one"
    # It turns output positions into input positions, without looking at the elements.
    INDEX = "index"
    # Any number of outputs for each input, with nothing kept between inputs.
    ELEMENT = "element"
    # It keeps something between inputs, so it runs in one place, in order.
    SEQUENCE = "sequence"


def allow_depth(depth: int) -> None:
    """Raise Python's recursion limit if a graph this deep would take much of it."""
    if (frames := depth * _FRAMES_A_LEVEL) > sys.getrecursionlimit() // 2:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEFAULT_RECURSION_LIMIT + frames))


class Node(ABC):
    """One operation and its inputs. Nodes never change once they are built."""

    name: str
    kind: OpKind
    # Whether it gives something else in another epoch or pass.
    varies = False
    # False for one that never changes the stream, and so may come and go between save and resume.
    is_in_state = True
    # True for a sequence operation that is the user's code, and so never moves to the sequencer.
    runs_in_trainer = False
    # For a source whose inputs are a detail of how it works: what `explain` shows for them all.
    summary = ""
    # For a named mix. Each input then has nodes of its own, whose draws are keyed by its name.
    input_names: tuple[str, ...] = ()
    # True for a node at which samples get their origins. Their indices are below `index_limit`.
    gives_origins = False
    index_limit = 0
    # True if it tells its samples apart by their details, and not by their indices.
    origins_are_details = False
    # Whether it may give elements that can't be traced to samples.
    may_lose_origins = False
    # Whether it has random access whenever its inputs do.
    keeps_random_access = True
    # Copies with the same number above 0 share one key, and so choose and order alike.
    order_group = 0

    def __init__(self, *inputs: "Node") -> None:
        self.inputs = inputs
        self.depth: int = 1 + max((node.depth for node in inputs), default=0)
        if self.depth > MAX_DEPTH:
            raise ArgumentError(
                f"This pipe has more than {MAX_DEPTH:,} operations in a row, which is the limit. "
                "Join many pipes with one call, as in first.concat(*others), and many functions in "
                "one map."
            )
        allow_depth(self.depth)
        self._follow_access()
        self.endless: bool = any(node.endless for node in inputs)
        # Its elements are batches that haven't been collated.
        self.batched: bool = any(node.batched for node in inputs)
        # Each rank sees different elements here.
        self.sharded: bool = any(node.sharded for node in inputs)
        # The user's functions and objects that it calls.
        self.user_code: tuple[Any, ...] = ()

    def with_inputs(self, *inputs: "Node") -> Self:
        """The same operation on inputs that have been copied, shuffled, split or dealt."""
        other = copy.copy(self)
        other.inputs = inputs
        other._follow_access()
        other.sharded = self.sharded or any(node.sharded for node in inputs)
        other.depth = 1 + max((node.depth for node in inputs), default=0)
        return other

    def _follow_access(self) -> None:
        inputs_have_it = all(node.random_access for node in self.inputs)
        self.random_access: bool = self.keeps_random_access and inputs_have_it
        if self.kind in (OpKind.INDEX, OpKind.SEQUENCE):
            self.kind = OpKind.INDEX if self.random_access else OpKind.SEQUENCE

    @property
    def input(self) -> "Node":
        return self.inputs[0]

    @property
    def runs_in_order(self) -> bool:
        return self.kind is OpKind.SEQUENCE

    @property
    def label(self) -> str:
        """How messages refer to it."""
        return self.name

    @property
    def key_name(self) -> str:
        """The name that its draws are keyed by, together with its number among nodes of that name.

        So adding an operation of another name to the pipe doesn't change this one's draws.
        """
        return self.name

    def order_arguments(self) -> dict[str, Any]:
        """The scalar arguments that affect the order, which a saved state must agree with."""
        return {}

    def size(self, epoch: "EpochContext") -> int | None:
        """How many elements it has, `ENDLESS`, or None if unknown. Ask through `epoch.size`."""
        return None

    def read(self, context: "TaskContext", index: Indices, pass_key: int) -> Rows:
        """With random access: the elements at `index`, which is never empty, in one pass."""
        raise NotImplementedError(f"{self.name} has no random access")

    def read_ahead(self, context: "TaskContext", index: Indices, pass_key: int) -> None:
        """`read` will soon be given just these arguments, so slow files may be fetched now.

        A node passes on to its inputs what it will ask of them. No result depends on it.
        """
        return

    def reads_once(self, source: "Node") -> bool:
        """Whether each of its passes takes from one pass of that input, in order from the start."""
        return True

    def input_counts(self, epoch: "EpochContext", count: int) -> Sequence[int]:
        """With random access: how far its first `count` elements reach into each input."""
        return [count] * len(self.inputs)

    def new_store(self) -> "Store | None":
        """The shared memory that it needs for each job."""
        return None

    def origin_at(self, index: int, detail: int) -> tuple[str | None, int]:
        """If it gives origins: the file of the sample with this code, and its row there."""
        return None, index

    def origins_at(self, index: int, detail: int) -> Sequence[tuple[str | None, str | None, int]]:
        """The same with a mix's input first. A saved element may have one, or join samples."""
        return [(None, *self.origin_at(index, detail))]

    def describe(self, index: int, detail: int) -> tuple[str, str]:
        """If it gives origins: what a message calls that sample, and its file or key if known."""
        return f"sample {index}", ""


class OneToOne(Node):
    """Makes one element of each element."""

    kind = OpKind.ONE_TO_ONE
    # Whether the planner may move it from before the split to each rank's own share.
    can_move = True
    # Whether it only prepares elements for the next operation, and isn't worth a stage of its own.
    is_auxiliary = False

    def size(self, epoch: "EpochContext") -> int | None:
        return epoch.size(self.input)

    def read(self, context: "TaskContext", index: Indices, pass_key: int) -> Rows:
        rows = self.apply(context, self.input.read(context, index, pass_key))
        return context.mend(context, self, rows, index, pass_key) if context.mend else rows

    def read_ahead(self, context: "TaskContext", index: Indices, pass_key: int) -> None:
        # One with a `read` of its own, such as a cache, may not ask its input for these.
        if type(self).read is OneToOne.read:
            self.input.read_ahead(context, index, pass_key)

    @abstractmethod
    def apply(self, context: "TaskContext", rows: Rows) -> Rows: ...


class ElementOp(Node):
    """Makes any number of outputs from each element, so random access ends here."""

    kind = OpKind.ELEMENT
    keeps_random_access = False

    @property
    def label(self) -> str:
        name = "source" if self.summary else self.name
        return f"{name}({function_name(self.user_code[0])})" if self.user_code else name


class Selection(ElementOp):
    """Keeps some of its elements. Failures are kept, for the loader to decide on."""

    # Whether it must run in the stage of the expansion before it, whose ordinals it reads.
    reads_ordinals = False

    @abstractmethod
    def apply(self, context: "TaskContext", rows: Rows) -> Rows: ...


class Expansion(ElementOp):
    """Makes any number of outputs from each element, as `flat_map` does.

    They may be too many for one task, so workers send them a part at a time.
    """

    # The most outputs in one part, and the most parts kept ready (0 for as many as fit).
    part_size = 4096
    parts_ahead = 0
    # True if the maps and filters before it must not run in the same stage.
    runs_alone = False
    # Whether its generator may fill one buffer again and again, so that outputs must be copied.
    may_reuse_outputs = True
    # How many later inputs `foresee` is shown, where they have random access.
    inputs_ahead = 0
    # True if `expand` gives pairs of an output and its number, which then stands for its ordinal in
    # `origins_of`, or of a `Table` and its rows' numbers. It raises its errors as the cause of an
    # `OutputError`.
    numbers_outputs = False
    may_lose_origins = True

    @abstractmethod
    def expand(self, value: Any) -> Iterable[Any]: ...

    def foresee(self, value: Any, later: list[Any]) -> None:
        """Called before `value` is expanded. The `later` inputs may go to other workers."""

    def traced(self, codes: "OriginCodes", inputs: Rows) -> Origins:
        """What `origins_of` is given for these inputs."""
        return inputs.origins

    def origins_of(
        self, codes: "OriginCodes", inputs: Origins, rows: Indices, ordinals: Indices
    ) -> Origins:
        """The origins of outputs, given each one's row among the inputs and its ordinal there."""
        if inputs.dtype.hasobject:
            inputs = as_origins([shared_origin(codes, origin) for origin in inputs])
        return inputs[rows]


def shared_origin(codes: "OriginCodes", origin: OriginCode) -> OriginCode:
    """Nothing says which of a batch's members an output is made of, so it gets them all."""
    if not isinstance(origin, BatchOrigin):
        return origin
    members = codes_in(origin)
    return members if len(members) <= _MOST_SHARED_ORIGINS else codes.untraced(origin)


def function_name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
