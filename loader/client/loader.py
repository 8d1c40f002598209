"""`Loader`: the iterable in the training loop."""

import contextlib
import dataclasses
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import count
from types import ModuleType
from typing import Any, Self, get_args

from feedline import arguments
from feedline.client import ranks, stats
from feedline.client.advice import WaitAdvice
from feedline.client.control import LightningSampler, PipeControl
from feedline.client.device import arrays
from feedline.client.device.hand_over import HandOver, OnDevice
from feedline.client.lightning import hooks
from feedline.client.open_epochs import OpenEpochs
from feedline.client.pipe_changes import PipeChanges, require_same_lengths
from feedline.client.rank_check.check import RankCheck
from feedline.client.stats import BadSample, BatchInfo, MixMeter, Stats
from feedline.errors import ArgumentError, FeedlineError
from feedline.graph.contexts import OnError, Runtime, Settings, ShortStep
from feedline.graph.error_policy import sample_error
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.ops.rewrites import rewritten
from feedline.pipes.description import TO_GET_A_LENGTH
from feedline.pipes.pipe import Pipe, nodes_of
from feedline.plan.error_count import BadSamples, checked_limit
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition, advanced
from feedline.plan.tasks import LEFT_OUT
from feedline.progress import progress_bar
from feedline.protocol.messages import Progress
from feedline.protocol.totals import Totals
from feedline.service import default_share
from feedline.service.launch import Cluster, Placement, launch
from feedline.service.session import CLOSED, Session
from feedline.state import checkpoint, earlier_order
from feedline.state.cursor import Cursor
from feedline.storage.options import DiskOptions
from feedline.stream.epoch import Epoch, open_epoch
from feedline.stream.lane import Executor, Meter
from feedline.stream.split import Ending

_REPORT_SECONDS = 1


class Loader:
    """Gives a pipe's batches to a training loop, with the work done in other processes.

    Each loop over the loader is one epoch. The batches depend only on the pipe, `seed`, the epoch,
    `rank` and `world_size`. Workers start at the first batch, and stop at `close()`, at the end of
    a `with` block, or when the loader is dropped.

    `len(loader)` is the number of steps in a whole epoch. It raises `TypeError` if they can't be
    counted ahead. A new loop cancels an unfinished one and begins the next epoch, but over an
    endless pipe it goes on with the next step.

    Args:
        pipe: What to load.
        workers: A fixed number of worker processes. 0 works in this process, with the same result.
            By default the pool sizes itself, from this rank's share of the CPUs.
        address: Use a running service. By default `FEEDLINE_ADDRESS`, unless `workers` is given.
        key: That service's key file. By default `FEEDLINE_KEY`.
        cluster: Run the workers on Ray: see `feedline.ray`.
        share: By default a host's ranks do their common work once, where that is safe. False never
            shares, True asks for it, and a name shares with all loaders of that name.
        seed: The seed of every shuffle and random draw. Pass your run's, the same on all ranks:
            `torch.manual_seed` doesn't set it.
        epochs: How many epochs there are. Nothing is made ahead for a later one, and a loop over it
            is empty.
        rank: This process's rank. By default torch.distributed's, JAX's, `RANK`, or 0.
        world_size: The number of ranks. By default torch.distributed's, JAX's, `WORLD_SIZE`, or 1.
        group: The torch.distributed group whose ranks divide the samples, as with model
            parallelism.
        equal_steps: False lets ranks end apart after `sharding_filter`.
        prefetch: The most batches of an epoch to keep ready. By default about 96 MB of them, but at
            least two for each worker.
        on_error: What a bad sample does: `"raise"`, `"skip"` or `"replace"`.
        max_errors: The most bad samples in an epoch: a number, a fraction of its samples, or None
            for any.
        timeout: The seconds that one call of a source or function may take in a worker. It has no
            effect with `workers=0`.
        output: The kind of array in a batch: `"numpy"`, `"torch"` or `"jax"`.
        device: The torch or JAX device to which the arrays go, or its name.
        on_device: `on_device(batch, generator)` changes each batch on that device. It needs
            `output="torch"`.
        with_info: Yield `(batch, info)`. Use it under a framework that reads ahead, where
            `loader.info` may be the next batch's.
        start_method: `"fork"` forks the workers from this process, for a pipe that can't be
            pickled. By default they are fresh interpreters.
        modules: Your own modules and packages, to send to workers on other machines.
        cache_dir: A folder in which each host keeps remote files. By default `FEEDLINE_CACHE_DIR`,
            or none.
        cache_bytes: The most bytes in that folder. By default `FEEDLINE_CACHE_BYTES`, or half of
            the free space.

    Examples:
        >>> pipe = fl.source(np.arange(6)).batch(4).collate()
        >>> with fl.Loader(pipe, workers=0) as loader:
        ...     for batch in loader:
        ...         print(batch, loader.info.step)
        [0 1 2 3] 0
        [4 5] 1
        >>> loader
        <Loader epoch 1, step 0, 0 workers, rank 0 of 1, seed 0, closed>

    Notes:
        `loader.info` describes the latest batch: its `epoch`, `step`, `index`, `origins` and
        `padding`, which counts the last rows that only repeat other samples.
    """

    def __init__(
        self,
        pipe: Pipe,
        *,
        workers: int | None = None,
        address: str | None = None,
        key: str | os.PathLike[str] | None = None,
        cluster: Cluster | None = None,
        share: str | bool | None = None,
        seed: int = 0,
        epochs: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        equal_steps: bool = True,
        prefetch: int | None = None,
        on_error: OnError = "raise",
        max_errors: int | float | None = 100,
        timeout: float | None = None,
        output: arrays.Output = "numpy",
        device: Any = None,
        on_device: OnDevice | None = None,
        with_info: bool = False,
        start_method: str | None = None,
        modules: Sequence[str | ModuleType] = (),
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        (self._node,) = nodes_of("Loader", [pipe])
        self._placement = Placement.checked(
            workers, address, start_method, key, modules, cluster, share
        )
        self._share = share
        is_for_service = bool(self._placement.endpoint or self._placement.cluster)
        self._disk = DiskOptions.checked(cache_dir, cache_bytes, is_for_service)
        self._seed = arguments.integer("Loader: seed", seed, None)
        self._epoch_count = arguments.optional_integer("Loader: epochs", epochs, 1) or ENDLESS
        self._rank = arguments.optional_integer("Loader: rank", rank)
        self._world_size = arguments.optional_integer("Loader: world_size", world_size, 1)
        if rank is not None and world_size is not None:
            ranks.find_ranks(rank, world_size)
        self._prefetch = arguments.optional_integer("Loader: prefetch", prefetch, 1)
        self._on_error = arguments.choice("Loader: on_error", on_error, get_args(OnError))
        self._max_errors = checked_limit(max_errors)
        self._timeout = None if timeout is None else arguments.seconds("Loader: timeout", timeout)
        self._group = group
        self._equal_steps = arguments.choice("Loader: equal_steps", equal_steps, (False, True))
        self._answers = ranks.Answers()
        weak = weakref.proxy(self)
        self._check = RankCheck(lambda: weak._plan)
        self._hand_over = HandOver(output, device, on_device)
        self._with_info = arguments.choice("Loader: with_info", with_info, (False, True))

        self.info: BatchInfo | None = None
        """Describes the latest batch. It is None before the first.

        It has the batch's `epoch` and `step`, the source `index` of each row, each row's `origins`,
        and `padding`: how many of the last rows are filler or replacements.
        """
        # The two attributes of torch's DataLoader that frameworks look for.
        self.sampler = self.batch_sampler = LightningSampler(self)
        self._short_step: ShortStep = "spread"
        self._keeps_steps = False
        self._bad = BadSamples(BadSample.of)
        # Always replaced whole, so that a signal handler never sees half a change.
        self._cursor = self._cursor_before = Cursor()
        self._epochs = OpenEpochs()
        # The graph in which a state of an earlier format finishes its epoch.
        self._earlier_order: Node | None = None
        # What `set_epoch` was given while an epoch was being read.
        self._chosen: int | None = None
        self._urgencies = count()
        self._stop_executor: Any = None
        self._is_closed = False
        self._meter = Meter()
        self._mix_meter = MixMeter(self._cursor)
        self._report_at = 0.0
        self._has_advised = False
        self._wait_advice = WaitAdvice()

    @cached_property
    def _plan(self) -> Plan:
        # Made at first use, since frameworks often build loaders before the process group.
        return self._plan_of(self._earlier_order)

    def _plan_of(self, earlier_order: Node | None) -> Plan:
        rank, world_size = ranks.find_ranks(self._rank, self._world_size, self._group)
        settings = Settings(
            seed=self._seed,
            rank=rank,
            world_size=world_size,
            on_error=self._on_error,
            max_errors=self._max_errors,
            prefetch=self._prefetch or 0,
            short_step=self._short_step,
            timeout=self._timeout,
            as_written=earlier_order is not None,
            equal_steps=self._equal_steps,
            keeps_steps=self._keeps_steps,
        )
        return Plan.of(Graph(earlier_order or rewritten(self._node)), settings)

    @cached_property
    def _runtime(self) -> Runtime:
        return Runtime(self._plan.graph, self._disk)

    @cached_property
    def _executor(self) -> Executor:
        began = time.perf_counter()
        self._meter.started_at = self._meter.started_at or began
        self._changes = PipeChanges(self._plan.graph, self._placement)
        placement = self._placement
        if self._plan.settings.as_written and isinstance(placement.share, str):
            # The clients of a named job may change to today's order at different times.
            placement = placement._replace(share=f"{placement.share} as written")
        if self._share is None and placement.has_own_interpreters:
            name = default_share.job_name(self._plan, (self._check.place, self._disk))
            placement = placement._replace(default_job=name)
        feeds_gpu = self._hand_over.feeds_gpu(placement.forks)
        executor = launch(
            self._plan, self._runtime, placement, self._meter, self._require_open, feeds_gpu
        )
        self._meter.blocked += time.perf_counter() - began
        closing = contextlib.ExitStack()
        closing.callback(self._runtime.stores.clear)
        closing.callback(executor.close)
        self._stop_executor = weakref.finalize(self, closing.close)
        self._hand_over.open(closing)
        if self._is_closed:  # by another thread, while it started
            self.close()
        return executor

    def _end_job(self) -> None:
        """Drop what was made ahead. The next batch starts a job from the pipe as it is then."""
        self._hand_over.drop_ahead()
        for epoch in self._epochs.take_all():
            epoch.close()
        if self._stop_executor:
            self._stop_executor()
        self._stop_executor = None
        for name in ("_runtime", "_executor"):
            vars(self).pop(name, None)

    def _find_ranks_again(self) -> None:
        """The process group may have begun since the plan was made."""
        if ranks.have_changed(self._plan, self._rank, self._world_size, self._group):
            if self._epochs.current:
                self._end_epoch()
            self._end_job()
            del self._plan
        self._answers.verify(self._plan)

    @property
    def rank(self) -> int:
        """This process's rank: the one that was given, or else the one that is found now.

        Examples:
            >>> loader = fl.Loader(fl.source(range(8)).batch(2), workers=0, rank=1, world_size=2)
            >>> loader.rank, loader.world_size
            (1, 2)
        """
        return self._present_ranks()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks that divide each step. Read it after `init_process_group`."""
        return self._present_ranks()[1]

    @property
    def errors(self) -> list[BadSample]:
        """The samples that were skipped or replaced in this epoch, or since a resume within it.

        Each has `stage`, `message`, `origins`, and `where`: its file or key, if known. `index` is
        its index in a source with random access, or its block in streamed files, where
        `origins[0].index` is its row.

        Examples:
            >>> loader = fl.Loader(fl.source(["1", "x"]).map(int), workers=0, on_error="skip")
            >>> list(loader), [(bad.stage, bad.index) for bad in loader.errors]
            ([1], [('map(int)', 1)])
        """
        return self._bad.listed

    def _prepare_epoch(self) -> None:
        """Before an epoch's first step here, see that the job is the one that it needs."""
        if self._is_past_earlier_order(self._cursor):
            self._cursor = self._cursor_before = Cursor(self._cursor.epoch)
            self._follow(self._plan_of(None))
        if self._stop_executor and self._changes.need_new_job():
            self._end_job()
        require_same_lengths(self._plan.graph)
        self._bad = BadSamples(BadSample.of, self._cursor.epoch, self._cursor.bad_samples)

    def _is_past_earlier_order(self, cursor: Cursor) -> bool:
        return bool(self._earlier_order) and not cursor.steps and not cursor.position.samples

    def _follow(self, plan: Plan) -> None:
        """Change between today's order and that of an earlier state."""
        self._end_job()
        self._earlier_order = plan.graph.output if plan.settings.as_written else None
        self._plan = plan
        # Both meters know the operations by their numbers, which differ between the plans.
        self._meter.in_operations.clear()
        self._mix_meter = MixMeter(Cursor())

    def __iter__(self) -> Iterator[Any]:
        """One epoch, chosen at the first `next`. It cancels an earlier, unfinished iterator.

        Over an endless pipe it goes on with the next step, unless another epoch was chosen.
        """
        hooks.attach()
        return _Batches(self)

    def __len__(self) -> int:
        """The steps in a whole epoch, also after a resume within it."""
        self._find_ranks_again()
        cursor = self._cursor if self._chosen is None else Cursor(self._chosen)
        plan = self._plan_of(None) if self._is_past_earlier_order(cursor) else self._plan
        self._answers.note("len(loader)", plan, partial(_steps_in_epoch, cursor=cursor))
        steps = _steps_in_epoch(plan, cursor)
        if steps is None or steps == ENDLESS:
            why = "never end" if steps else "can't be counted ahead"
            raise TypeError(f"This loader has no length: its steps {why}. {TO_GET_A_LENGTH}")
        return steps

    def __repr__(self) -> str:
        if "_wait_advice" not in vars(self):  # `__init__` has raised, or hasn't finished
            return object.__repr__(self)
        cursor = self._cursor if self._chosen is None else Cursor(self._chosen)
        words = [f"epoch {cursor.epoch}", f"step {cursor.steps:,}", self._workers_in_words()]
        with contextlib.suppress(Exception):  # using the loader will say what is wrong
            words.append("rank {} of {}".format(*self._present_ranks()))
        words.append(f"seed {self._seed}")
        return f"<Loader {', '.join(words)}{', closed' * self._is_closed}>"

    def _workers_in_words(self) -> str:
        workers = self._placement.workers
        if self._placement.endpoint:
            return "a service's workers"
        if workers is None:
            return "workers as needed"
        return f"{workers} worker{'s' * (workers != 1)}"

    def _present_ranks(self) -> tuple[int, int]:
        """It makes no plan, which would fix the ranks before a framework has set them."""
        given, plan = (self._rank, self._world_size, self._group), vars(self).get("_plan")
        if plan and not ranks.have_changed(plan, *given):
            return plan.settings.rank, plan.settings.world_size
        return ranks.find_ranks(*given)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. Without it, the loops count 0, 1, 2 and so on.

        Choosing the epoch that a loaded state or an endless pipe is in keeps its position.

        Examples:
            >>> loader = fl.Loader(fl.source(range(10)).shuffle(), workers=0)
            >>> first = list(loader)
            >>> loader.set_epoch(0)
            >>> list(loader) == first
            True
        """
        epoch = arguments.integer("set_epoch: epoch", epoch)
        if self._epochs.current:
            self._chosen = None if self._node.endless and epoch == self._cursor.epoch else epoch
        elif epoch != self._cursor.epoch:
            self._go_to_epoch(epoch)

    def skip(self, steps: int) -> int:
        """Move on as if so many batches had been taken, and return how many were skipped.

        Call it on every rank. The next batch follows the skipped ones, whether it comes from the
        open iterator or from a new loop. So it also gets past a step that has raised.

        Examples:
            >>> loader = fl.Loader(fl.source(range(10)).batch(2), workers=0)
            >>> loader.skip(3), list(loader)
            (3, [[6, 7], [8, 9]])

        Notes:
            - It stops at the end of the epoch. The next loop then yields nothing.
            - With random access it reads nothing. A stream runs up to its last `batch`, and bad
              samples there raise or are listed as usual. Within a loop it may also cost a resume.
            - The functions that a rank runs on its own share aren't called, so their failures
              aren't seen. What `on_error="skip"` would have left out there counts as a step.
        """
        steps = arguments.integer("skip: steps", steps)
        self._require_open()
        if not steps:
            return 0
        self._find_ranks_again()
        self._answers.note("skip", self._plan, lambda plan: plan.settings.world_size)
        if self._chosen is not None:
            self._end_epoch()
        if self._cursor.epoch >= self._epoch_count:
            return 0
        if not (self._epochs.current or self._epochs.skip):
            self._prepare_epoch()
        epoch, start = self._epochs.begin_skip(), self._cursor
        if self._plan.stream or self._plan.shards:
            epoch = epoch or self._open(start)
            try:
                with self._progress_bar("Skipping steps", steps) as show:
                    self._skip_streamed(epoch, steps, show)
            except BaseException:
                epoch.close()
                raise
            self._epochs.end_skip(epoch)
        else:
            plan = self._plan.with_remixes(start.remixes)
            position, done = advanced(plan, start.epoch, start.position, steps)
            if done:
                self._move_on(done, position)
        self._cursor_before = self._cursor
        return self._cursor.steps - start.steps

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed out, as JSON data.

        It needs no live worker, and is safe in a signal handler.

        Examples:
            >>> loader = fl.Loader(fl.source(range(10)).batch(2), workers=0)
            >>> batch = next(iter(loader))
            >>> state = loader.state_dict()
            >>> state["epoch"], state["steps"]
            (0, 1)

        Notes:
            A state from an epoch's last batch resumes in that epoch, so the first loop yields
            nothing. One from after the loop resumes with the next epoch.
        """
        self._answers.note("state_dict", self._plan, partial(checkpoint.save, cursor=self._cursor))
        return checkpoint.save(self._plan, self._cursor)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, *, remix: bool = False
    ) -> None:
        """Make the next loop go on from a saved position.

        A state from another seed, pipe or data raises `StateError`, which names the difference.

        Args:
            state_dict: What `state_dict()` or `merge_states` returned.
            strict: False keeps the position in files that you have corrected.
            remix: Have every source go on where it stood, although the pipe has other maps,
                filters, `pack` lengths or mixture weights, or more files.

        Examples:
            >>> samples = fl.source(range(10))
            >>> first = fl.Loader(samples.batch(4), workers=0)
            >>> next(iter(first))
            [0, 1, 2, 3]
            >>> second = fl.Loader(samples.batch(3), workers=0)
            >>> second.load_state_dict(first.state_dict())
            >>> list(second)
            [[4, 5, 6], [7, 8, 9]]

        Notes:
            With `strict=False` and another order, such as another seed's, only the epoch and the
            number of samples are kept. So that epoch isn't one exact pass. It is refused where the
            number would count something else, as after another `pack` length.
        """
        remix = arguments.choice("load_state_dict: remix", remix, (False, True))
        self._find_ranks_again()
        order, state_dict = earlier_order.for_state(self._node, state_dict, self._plan_of)
        plan = self._plan_of(order) if order or self._earlier_order else self._plan
        load = partial(checkpoint.load, saved=state_dict, strict=strict, remix=remix)
        with self._progress_bar("Loading the loader's state"):  # a remix reads data
            cursor = load(plan)
        if plan is not self._plan:
            self._follow(plan)
        self._cursor = self._cursor_before = cursor
        self._answers.note("load_state_dict", self._plan, lambda p: checkpoint.save(p, load(p)))
        self._mix_meter = MixMeter(self._cursor)
        self._chosen = None
        self._drop_current()

    def scale(self, workers: int) -> None:
        """Set the number of the loader's own workers, at any time. It then stays fixed.

        The batches stay the same. To resize a running service, use `feedline scale`.

        Examples:
            >>> loader = fl.Loader(fl.source(range(10)))
            >>> loader.scale(4)
            >>> loader
            <Loader epoch 0, step 0, 4 workers, rank 0 of 1, seed 0>
        """
        workers = arguments.integer("scale: workers", workers, 1)
        if self._placement.workers == 0 or self._placement.endpoint:
            raise ArgumentError(
                "scale: this loader has no workers of its own. Make it with workers=1 or more, or "
                "resize a running service with `feedline scale N`."
            )
        self._require_open()
        if self._stop_executor or self._placement.cluster:
            assert isinstance(self._executor, Session)
            self._executor.scale(workers)
        self._placement = self._placement._replace(workers=workers)

    def stats(self) -> Stats:
        """Return where the time has gone since the first batch. The result prints as a table.

        It has the seconds of each of the `operations`, the seconds that the trainer has `waited` of
        those `elapsed`, the number of `batches`, and what the `inputs` of named mixes have given.

        Examples:
            >>> loader = fl.Loader(fl.source(range(10)).map(str).batch(5), workers=0)
            >>> batches = list(loader)
            >>> loader.stats().batches, "map(str)" in loader.stats().operations
            (2, True)
        """
        return stats.summarize(self._meter, self._plan.graph, self._mix_meter.totals(self._plan))

    def close(self) -> None:
        """Stop the loader's processes. Any thread may call it.

        The batches that you hold and `state_dict()` stay usable.

        Examples:
            >>> loader = fl.Loader(fl.source(range(10)), workers=0)
            >>> loader.close()
            >>> next(iter(loader))
            Traceback (most recent call last):
            feedline.protocol.errors.FeedlineError: This loader is closed...
        """
        self._is_closed = True
        self._check.close()
        self._hand_over.drop_ahead()
        epochs = self._epochs.take_all()
        if self._stop_executor:
            self._stop_executor()
            for epoch in epochs:
                with contextlib.suppress(ValueError):  # its generators run in another thread
                    epoch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Loader can't be pickled. Save loader.state_dict() instead.")

    def _control(self) -> PipeControl:
        return PipeControl(self)

    def _require_open(self) -> None:
        if self._is_closed:
            raise FeedlineError(CLOSED) from None

    def _begin(self) -> Epoch:
        self._require_open()
        ranks.require_known(self._rank, self._world_size)
        self._find_ranks_again()
        is_new = not self._epochs.skip
        if current := self._epochs.current:
            if not self._node.endless or self._chosen is not None:
                self._end_epoch()
            elif current.has_failed:
                self._drop_current()
            elif self._changes.need_new_job():
                self._end_job()
            else:
                return current
        if self._cursor.epoch >= self._epoch_count:
            raise StopIteration
        if is_new:
            self._prepare_epoch()
        self._check.begin(self._group)
        return self._epochs.begin(self._cursor, self._open)

    def _open(self, cursor: Cursor) -> Epoch:
        epoch, steps, position, remixes, *_ = cursor
        plan, urgency = self._plan.with_remixes(remixes), next(self._urgencies)
        return open_epoch(plan, self._runtime, self._executor, epoch, position, urgency, steps)

    def _prefetch_epoch(self, number: int) -> None:
        if number < self._epoch_count and not self._plan.settings.as_written:
            self._epochs.prefetched = self._open(Cursor(number))

    def _end_epoch(self) -> None:
        cursor = self._cursor
        ended = cursor if cursor.is_at_final_take(self._plan) else None
        self._go_to_epoch(cursor.epoch + 1 if self._chosen is None else self._chosen, ended)

    def _go_to_epoch(self, epoch: int, ended: Cursor | None = None) -> None:
        self._cursor, self._chosen = Cursor(epoch, ended=ended), None
        self._drop_current()

    def _drop_current(self) -> None:
        self._epochs.drop_current()
        self._hand_over.drop_ahead()

    def _skip_streamed(self, epoch: Epoch, steps: int, show: Callable[[int], None]) -> None:
        for done in range(1, steps + 1):
            found = epoch.skip_step()
            if isinstance(found, Ending) and not found.error:
                return
            if found.left_out:
                self._bad.add(found.left_out, self._plan, self._cursor.steps)
            if not isinstance(found, Ending):
                self._move_on(1, found.position)
                show(done)
            elif isinstance(found.error, Failure):
                raise sample_error(found.error, self._plan.graph.codes, self._plan.settings)
            elif found.error:
                raise found.error

    def _move_on(self, steps: int, position: EpochPosition) -> None:
        cursor = self._cursor
        steps, bad = cursor.steps + steps, self._bad.in_state
        self._cursor = Cursor(cursor.epoch, steps, position, cursor.remixes, bad_samples=bad)
        if self._plan.graph.counted:
            self._mix_meter.note(self._cursor)

    def _progress_bar(
        self, label: str, total: int | None = None
    ) -> contextlib.AbstractContextManager[Callable[[int], None]]:
        return progress_bar(label, total, on_this_rank=False if self._plan.settings.rank else None)

    def _first(self, epoch: Epoch) -> Any:
        """The first batch after opening an epoch. A stream first reads up to its position."""
        cursor = self._cursor
        if not (cursor.steps and self._plan.stream):
            return self._next(epoch)
        with self._progress_bar(f"Resuming epoch {cursor.epoch} at step {cursor.steps:,}"):
            return self._next(epoch)

    def _next(self, epoch: Epoch) -> Any:
        self._cursor_before = self._cursor
        while step_and_position := epoch.next():
            (value, index, padding, tolerated, origins), position = step_and_position
            if tolerated:
                self._bad.add(tolerated, self._plan, self._cursor.steps)
            if type(value) is Failure:
                raise sample_error(value, self._plan.graph.codes, self._plan.settings)
            if value is not LEFT_OUT:
                if not self._epochs.prefetched and epoch.is_nearly_done:
                    self._prefetch_epoch(epoch.number + 1)
                steps = self._cursor.steps
                value = self._hand_over.take(value, self._plan.settings, epoch.number, steps)
                if self._hand_over.looks_ahead and (following := epoch.peek()):
                    self._hand_over.start_ahead(following.value)
                self.info = info = BatchInfo(epoch.number, steps, index, padding)
                info._codes, info._origins = self._plan.graph.codes, origins
                self._move_on(1, position)
                self._meter.batches += 1
                return (value, info) if self._with_info else value
            self._move_on(0, position)
        self._check.poll()
        self._end_epoch()
        raise StopIteration

    def _report(self, now: float) -> None:
        """Tell the service how far this loader is, and the user if something is needlessly slow."""
        self._report_at = now + _REPORT_SECONDS
        self._check.poll()
        if isinstance(session := self._executor, Session):
            meter, elapsed = self._meter, now - self._meter.started_at
            made = meter.batches, meter.in_tasks, meter.bytes, session.results_taken
            totals = Totals(elapsed, meter.in_next, *made)
            session.send(Progress(self._cursor.epoch, self._cursor.steps, totals))
            self._wait_advice.follow(totals, session.service.follow(totals), self.stats)
            if session.is_shared:
                return
        if not self._has_advised:
            is_decided = self._share is False or (
                not self._placement.endpoint and default_share.has_ranks_beside(self._plan)
            )
            self._has_advised = is_decided or stats.warn_of_repeated_work(self._plan, self._meter)


def _steps_in_epoch(plan: Plan, cursor: Cursor) -> int | None:
    settings = plan.settings._replace(counts_stored_rows=plan.settings.on_error == "raise")
    plan = dataclasses.replace(plan, settings=settings)
    return plan.with_remixes(cursor.remixes).steps(cursor.epoch)


class _Batches:
    """The iterator over one epoch of a `Loader`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._epoch: Epoch | None = None
        self._is_finished = self._has_failed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._is_finished:
            raise StopIteration
        loader = self._loader
        began, meter = time.perf_counter(), loader._meter
        # The elapsed time must hold all of the time waited, the first call's preparations too.
        meter.started_at = meter.started_at or began
        if loader._epochs.was_skipped_in(self._epoch) and not self._has_failed:
            self._epoch = None
        take = loader._next
        if not self._epoch:
            left_open = loader._epochs.current  # an endless pipe goes on in it
            self._epoch = loader._begin()
            take = take if self._epoch is left_open else loader._first
        if self._has_failed or self._epoch is not loader._epochs.current:
            why = "an error" if self._has_failed else "a later iterator, a loaded state or close()"
            remedy = "for the next epoch; to go on in this one, load a state_dict() from it first"
            if loader._node.endless:
                remedy = "to go on"
            raise FeedlineError(f"This iterator was ended by {why}. Call iter(loader) {remedy}.")
        try:
            batch = take(self._epoch)
            if (now := time.perf_counter()) >= loader._report_at:
                meter.in_next, began = meter.in_next + now - began, now
                loader._report(now)
            return batch
        except StopIteration:
            self._is_finished = True
            raise
        except BaseException as error:
            self._has_failed = self._epoch.has_failed = True
            if isinstance(error, Exception):  # whatever `close` in another thread has caused
                loader._require_open()
            raise
        finally:
            meter.in_next += time.perf_counter() - began
