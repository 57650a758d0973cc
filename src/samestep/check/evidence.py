"""What the probe measures and the rules read. Plain data, so it crosses processes as JSON.

A *lane* is one of the parallel copies of a step: a replica of a strategy, or a TF1 tower.
A *site* is a piece of code that is called again and again: a training step or a forward pass.
Weights are named by their index in `Evidence.variables`; the copies of a mirrored variable are one.
"""

import dataclasses
import functools
import itertools
import math
import re
import types
import typing
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Place:
    """A line of the user's code. `argument` narrows a call to one of its keywords."""

    file: str
    line: int
    argument: str = ""


def at_argument(call: Place | None, argument: str) -> Place | None:
    return call and Place(call.file, call.line, argument)


@dataclass
class Variable:
    name: str
    shape: list[int]
    dtype: str
    itemsize: int
    place: Place | None
    role: Literal["model", "optimizer", "metric"]
    layer: str = ""
    device: str = ""
    trainable: bool = False
    mirrored: bool = False
    changed: bool = False
    identical_units: bool = False  # in the end, all its output units have the same weights
    regularizer: Place | None = None
    unused_update: Place | None = None  # where a TF1 op that assigns it was made, and never run

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Lane:
    rows: int
    digest: int
    shared_rows: int  # how many of them lane 0 got too
    source: Place | None


@dataclass
class Offer:
    """An input that a step slices its lanes' batches from."""

    rows: int
    taken: int
    digest: int
    place: Place | None


@dataclass
class Draw:
    """The output of one random op that reaches the loss."""

    place: Place | None
    lane: int
    digest: int
    per_row: bool
    dropout: bool
    outside: bool  # drawn before the step, and handed to it as a constant


@dataclass
class ModeCall:
    """A call of a layer that acts differently in training: dropout, noise or batch norm."""

    layer: int
    name: str
    statistics: bool
    training: bool
    asked: bool | None  # what the outermost model was told; None if it was told nothing
    learning: bool  # the step updates weights of that model
    untouched: bool  # the moving statistics still have their initial values
    local: bool  # it normalises with one replica's statistics
    place: Place | None  # where the outermost model was called
    line: Place | None  # where the layer was called, if the user's own code called it
    made: Place | None


@dataclass
class Squash:
    """A cross-entropy and what it was given."""

    expects: Literal["logits", "probabilities"]
    given: str  # "softmax", "sigmoid" or "": the last op before the loss
    low: float
    high: float
    constant: bool  # a softmax over one unit
    place: Place | None


@dataclass
class Broadcast:
    shapes: list[list[int]]  # both operands, then the result
    against_data: bool
    spelled_out: bool  # the extra axis was added on the same line
    place: Place | None


@dataclass
class Axis:
    """A softmax or a normalisation, and the axis that it works over."""

    kind: Literal["softmax", "normalisation"]
    over: Literal["one value", "batch", "features"]
    shape: list[int]
    place: Place | None


@dataclass
class BadLabels:
    """Labels that a cross-entropy is not defined for, and that no mask removes."""

    kind: Literal["range", "too large", "no class", "several classes"]
    share: float
    low: float
    high: float
    place: Place | None


@dataclass
class BoundedOutput:
    """A last activation with a limited range, and what the loss compares its output with."""

    activation: str
    place: Place | None
    as_logits: bool = False
    low: float = 0.0  # of the targets
    high: float = 0.0
    unreachable: float = 0.0  # the least squared error possible, over the targets' variance


@dataclass
class Clip:
    place: Place | None
    stock: bool
    before_reduce: bool
    before_unscale: bool
    gain: float  # norm after over norm before
    applied: float  # size of what reaches the optimizer, in the clip's own measure


@dataclass
class Descent:
    """One differentiated loss, and the weights whose gradients are treated alike."""

    place: Place | None  # of the loss
    gradient: Place | None
    update: Place | None = None
    merge: Place | None = None
    optimizer: Place | None = None
    weights: list[int] = field(default_factory=list)
    merged_twice: bool = False
    by_hand: bool = False
    scale: float = 1.0
    unscale: float = 1.0
    unscale_place: Place | None = None
    half: bool = False
    float16: bool = False
    lost: float = 0.0  # largest share of a weight's gradient entries that float16 rounds to 0
    lost_error: float = 0.0
    lost_weight: int | None = None
    mean_place: Place | None = None
    averaged: bool = False  # the loss is divided by something like the number of rows
    counts_own_rows: bool = False  # that number is read off the lane's own batch
    lane_means: bool = False  # the update is the plain sum of each lane's own mean
    clips: list[Clip] = field(default_factory=list)
    contributors: int = 0  # fewest lanes behind any one update
    separate: bool = False  # each lane applies its own gradient to one shared weight


@dataclass
class Entry:
    """The values that meet a model's first weight."""

    weight: int
    rows: int
    means: list[float]  # along the last axis
    spreads: list[float]
    low: float
    high: float


@dataclass
class PartedCopies:
    """A mirrored variable whose copies differ after a step."""

    variable: int
    values: list[float]  # of the entry that differs most, in the first copy and in another
    in_loss: bool
    place: Place | None  # of the assignment


@dataclass
class Pick:
    """One replica's part of a result or a batch, which the script took without the others."""

    replica: int
    replicas: int
    alone: bool  # no metric or reduction in the pass covers the other replicas
    place: Place | None


@dataclass
class Step:
    """One call of a site, traced op by op."""

    site: int
    call: int
    time: int
    training: bool
    place: Place | None
    role: str = ""  # "fit", "validation", "evaluate" or "predict" under Keras
    launch: Place | None = None  # of `strategy.run`
    update: Place | None = None
    labelled: bool = False
    lanes: list[Lane] = field(default_factory=list)
    offered: Offer | None = None
    stacked: int = 0  # towers that share one device
    unused_towers: int = 0
    finite_votes: int = 0  # lanes whose gradients decide whether a loss scale skips the step
    read: list[int] = field(default_factory=list)
    used: list[int] = field(default_factory=list)  # the weights that the loss depends on
    reached: list[int] = field(default_factory=list)  # trainable, and a gradient could reach them
    frozen: list[int] = field(default_factory=list)
    pristine: list[int] = field(default_factory=list)
    updated: list[int] = field(default_factory=list)
    descended: list[int] = field(default_factory=list)  # updated by a gradient, not by a copy
    no_gradient: list[int] = field(default_factory=list)
    zero_gradient: list[int] = field(default_factory=list)
    penalised: list[int] = field(default_factory=list)
    dropped_losses: list[Place] = field(default_factory=list)
    stale_statistics: list[int] = field(default_factory=list)
    moved_statistics: list[int] = field(default_factory=list)
    partial_totals: list[int] = field(default_factory=list)  # variables that miss some lanes
    parted: list[PartedCopies] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    modes: list[ModeCall] = field(default_factory=list)
    squashes: list[Squash] = field(default_factory=list)
    broadcasts: list[Broadcast] = field(default_factory=list)
    axes: list[Axis] = field(default_factory=list)
    bad_labels: list[BadLabels] = field(default_factory=list)
    bounded_outputs: list[BoundedOutput] = field(default_factory=list)
    schedule_counters: list[int] = field(default_factory=list)  # at 0, and the update needs them
    descents: list[Descent] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)


@dataclass
class Logged:
    """A number that a step hands back, recomputed on tiled rows."""

    place: Place | None
    value: float
    averaged: bool
    one_lane: bool
    stock: bool
    printed: list[float] = field(default_factory=list)  # multiples of it that the script printed


@dataclass
class WeightGradient:
    """One weight's gradient on N devices, against its gradient on one."""

    weight: int
    ratio: float
    error: float
    share: float  # its length over the whole gradient's


@dataclass
class Tiled:
    """A step recomputed with every lane's batch filled with the same few rows."""

    key: str
    site: int
    rows: int  # of all lanes together
    lanes: int
    logged: list[Logged] = field(default_factory=list)
    ratio: float | None = None  # gradient on N devices over gradient on one
    error: float | None = None
    by_weight: list[WeightGradient] = field(default_factory=list)


@dataclass
class Cause:
    """The first op whose result changes when the lanes trade rows."""

    # It compares rows with rows, picks gathered rows by position, or averages a lane's rows.
    kind: Literal["pairs", "positions", "mean", "other"]
    op: str
    shape: list[int]
    place: Place | None
    stock: bool
    seen_at: Place | None = None  # of the op, if `place` is where its positions were made
    counts: list[float] = field(default_factory=list)  # that each lane divides its own loss by


@dataclass
class Difference:
    result: Literal["gradient", "loss", "variable", "output"]
    variable: int | None
    change: float  # as a share of the result's size
    totals: list[float | None]  # before and after, if it is one number; of the loss for a gradient
    cause: Cause

    @property
    def trains(self) -> bool:
        return self.result in ("gradient", "loss")


@dataclass
class Trade:
    """A step recomputed on the same global batch, after its lanes have traded rows."""

    site: int
    rows: list[int]  # of each lane
    results: list[str] = field(default_factory=list)  # the kinds that were compared
    obstacle: str = ""  # why some or all could not be
    differences: list[Difference] = field(default_factory=list)

    @property
    def uneven(self) -> bool:
        return len(set(self.rows)) > 1


@dataclass
class EmptyMean:
    """A NaN that a replica with no rows made, and that a step reports."""

    site: int
    call: int
    op: str
    replica: int
    combined: bool  # it reached a variable, or a reduction over the replicas
    masked: bool  # the replica had rows, and a mask left none of them
    place: Place | None


@dataclass
class NonFinite:
    call: int
    op: str
    backward: bool
    in_data: bool
    dtype: str
    weights: bool  # it reached the weights
    place: Place | None
    empty_replica: bool = False  # the op ran on a replica that had no rows


@dataclass
class Stream:
    """All the batches that one site was given from one line."""

    site: int
    training: bool
    role: str
    place: Place | None
    batches: int
    rows: int
    distinct: int
    singles: int  # distinct rows that came once
    rich: bool  # rows are detailed enough that two equal ones are the same example
    uneven: list[int] = field(default_factory=list)  # rows per lane in an unevenly split batch
    tokens: bool = False  # its rows are sequences of ids
    labelled: bool = False
    classes: int = 0
    classes_per_batch: float = 0.0
    clustering: float = 0.0  # share of the labels' variance that lies between batches
    succession: float = 0.0  # correlation of neighbouring batches' labels
    repeats: int = 0
    relabelled: int = 0
    signal: float | None = None  # how strongly labels follow inputs, in standard deviations
    better_signal: float | None = None  # the same for the arrays before they were reordered
    reordered: Place | None = None
    pool: int = 0  # distinct rows of the array that the batches came from
    pool_used: int = 0
    pool_place: Place | None = None
    pool_fitted: bool = False
    trained_on: int = 0  # for evaluation: its distinct rows that were trained on
    covers_training: float = 0.0
    unseen_classes: float = 0.0
    agreement: float | None = None  # of its labels with a linear fit to the training labels


@dataclass
class Stage:
    """One transformation of a `tf.data` pipeline."""

    kind: str
    parents: list[int]
    place: Place | None
    numbers: list[int] = field(default_factory=list)
    rows: int = -1  # of its input, if known
    random: bool = False  # it gives another result on each pass
    per_worker: bool = False  # made for `distribute_datasets_from_function`


@dataclass
class FrozenDraw:
    """A random value that was fixed when a function was traced."""

    place: Place | None
    function: str
    runs: int
    pipeline: bool


@dataclass
class Save:
    place: Place | None
    made: Place | None
    time: int
    holds: list[int]
    lacks: list[int]  # variables that training changed
    weights_only: bool  # a Keras format, which holds one model
    late: list[int] = field(default_factory=list)  # made after a Saver that meant to take all


@dataclass
class Restore:
    """A load, and the state in which the next step or pass found the variables."""

    place: Place | None
    time: int
    found: bool
    save: int | None = None
    use: int | None = None  # index into `Evidence.steps`
    loaded: list[int] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)  # initial, though the file has a value to fit
    absent: list[int] = field(default_factory=list)  # initial, and the file has none
    wiped: Place | None = None


@dataclass
class Optimizer:
    name: str
    place: Place | None
    in_scope: bool
    slots: int


@dataclass
class Apply:
    """A call that differentiates mirrored weights or hands gradients to an optimizer."""

    place: Place | None
    optimizer: int | None
    mirrored: bool
    in_replica: bool
    nested: Place | None = None  # the `tf.function` between `strategy.run` and this call
    exhausted: bool = False
    reader: Place | None = None  # the loop that used the iterator up


@dataclass
class Crash:
    kind: str
    message: str
    place: Place | None
    after_cut: bool = False
    nested: Place | None = None
    in_replica: bool = False


@dataclass
class Pass:
    """Consecutive steps in one run of a loop, such as an epoch, and what metrics did in it."""

    run: int  # of the loop; an inner loop interrupts it, and the same run then goes on
    loop: str  # the same for every run of one loop
    place: Place | None
    training: bool = False
    on_batch: bool = False  # its steps are Keras 3's `train_on_batch` or `test_on_batch`
    carried: list[int] = field(default_factory=list)  # counters that were not 0 when it began
    grew: list[int] = field(default_factory=list)
    reset: list[int] = field(default_factory=list)


@dataclass
class Feed:
    """Where the data of a `fit` or `evaluate` call is put together."""

    call: Place | None
    role: str
    model: Place | None  # where the model was made
    batching: Place | None = None  # the `batch` stage, or the generator or class that makes batches
    preparing: Place | None = None  # the last `map`, or the statement that last changed the array
    selecting: Place | None = None  # the statement that first made an array of these rows


@dataclass
class SmallerBatch:
    rows: int  # for each replica, as the script has it
    replicas: int
    factor: int


@dataclass
class Evidence:
    devices: int = 1
    device_memory: int = 0
    ending: Literal["finished", "crashed", "timeout", "too-big", "killed"] = "finished"
    crash: Crash | None = None
    failure: str = ""  # why the probe itself cannot work in this environment
    python: str = ""
    versions: dict[str, str] = field(default_factory=dict)  # of TensorFlow and Keras
    dialect: str = ""  # what the script was run as: "", "keras2" or "tf1"
    first_failure: Crash | None = None  # what made it necessary to run the script as `dialect`
    uses_keras: bool = False
    lacks_keras2: bool = False  # the script might run on tf_keras, which is not installed
    retry: str = ""  # how to run it again: a dialect, or "smaller-batch"
    smaller_batch: SmallerBatch | None = None
    statements: int = 0  # how many different ones ran
    mixed_policy: Place | None = None
    empty_gradient: Place | None = None  # a gradient was taken for an empty list of weights
    passes: list[Pass] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    shortened: bool = False
    replicas: int = 1
    strategy: Place | None = None
    lone_strategy: Place | None = None  # a MirroredStrategy that was given a single device
    named_devices: bool = False
    listed_devices: bool = False
    policy: Place | None = None
    looked_for_checkpoint: Place | None = None
    rewritten: bool = False  # trained weights were assigned from other weights between steps
    sources: list[str] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    applies: list[Apply] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    frozen_draws: list[FrozenDraw] = field(default_factory=list)
    non_finite: list[NonFinite] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)
    empty_means: list[EmptyMean] = field(default_factory=list)
    trades: list[Trade] = field(default_factory=list)
    tiled: list[Tiled] = field(default_factory=list)
    tiled_on_one: list[Tiled] = field(default_factory=list)
    shards_on_one: list[int] = field(default_factory=list)  # each `shard`'s count, on one device
    gaps: dict[str, str] = field(default_factory=dict)  # rule code to why it could not be measured

    @property
    def training(self) -> list[Step]:
        return [step for step in self.steps if step.training]

    @property
    def evaluation(self) -> list[Step]:
        """The forward passes that came after some training."""
        start = min((step.time for step in self.training), default=math.inf)
        return [step for step in self.steps if not step.training and step.time > start]

    def by_site(self) -> list[list[Step]]:
        """The traced training steps, one list for each site."""
        sites: dict[int, list[Step]] = {}
        for step in self.training:
            sites.setdefault(step.site, []).append(step)
        return list(sites.values())

    @property
    def stopped_by_strategy(self) -> bool:
        """Whether the script never got to its end, for a reason that a strategy could be behind."""
        words = r"strategy|scope|replica|mirrored|colocate|distribute"
        failed = self.crash and re.search(words, self.crash.message, re.IGNORECASE)
        stray = any(not v.mirrored for v in self.variables if v.trainable and v.shape)
        in_replica = self.crash and self.crash.in_replica and stray
        return bool(failed or in_replica) or self.ending == "too-big"

    def comparison(self, site: int) -> tuple[Tiled | None, Tiled | None]:
        """A site's tiled step on all devices, and on one."""
        many = next((tiled for tiled in self.tiled if tiled.site == site), None)
        one = (t for t in self.tiled_on_one if many and t.key == many.key and t.lanes == 1)
        return many, next(one, None)

    def resumes(self, restore: Restore, surely: bool = False) -> bool:
        """Whether the same weights are trained on after a restore; `surely`, by the same line."""
        use = None if restore.use is None else self.steps[restore.use]

        def outline(step: Step) -> object:
            return surely and step.update, [self.variables[index].shape for index in step.updated]

        earlier = (step for step in self.training if step.time < restore.time)
        return bool(use and use.training and any(outline(step) == outline(use) for step in earlier))

    def feed(self, consumer: Step | Stream) -> Feed:
        """How the data of a step or a stream was put together; empty outside of Keras's calls."""
        found = (f for f in self.feeds if (f.call, f.role) == (consumer.place, consumer.role))
        return next(found, Feed(consumer.place, consumer.role, None))

    def upstream(self, stage: Stage) -> list[Stage]:
        """The stages that come before one in its pipeline, nearest first."""
        found = list(stage.parents)
        for index in found:
            found += [parent for parent in self.stages[index].parents if parent not in found]
        return [self.stages[index] for index in found]

    def reshuffles(self, stage: Stage) -> list[Stage]:
        """The stages that make this one see another order on each pass."""
        live = itertools.takewhile(lambda other: other.kind != "cache", self.upstream(stage))
        return [other for other in live if other.random and other.kind != "map"]

    def names(self, indices: typing.Iterable[int]) -> str:
        names = [self.variables[index].name for index in indices]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return ", ".join(names[:3]) + more


def decode(kind: Any, data: Any) -> Any:
    """Rebuild a `kind` from what `dataclasses.asdict` and JSON made of it."""
    if data is None:
        return None
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: decode(_hints(kind)[name], value) for name, value in data.items()})
    if typing.get_origin(kind) is list:
        return [decode(typing.get_args(kind)[0], item) for item in data]
    if isinstance(kind, types.UnionType):
        return decode(typing.get_args(kind)[0], data)
    return data


_hints: Any = functools.cache(typing.get_type_hints)
