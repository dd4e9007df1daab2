"""Scores trained networks on a split: accuracy, loss, top-5 and balanced accuracy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxgate._kernels.dispatch import call_with_fast_forms
from jaxgate._types import PyTree, Variables
from jaxgate.config import TrainConfig
from jaxgate.data import Preprocessing, Split
from jaxgate.data.dataset import NO_LABEL
from jaxgate.devices import sweep
from jaxgate.devices.mesh import Layout, LocalShare
from jaxgate.devices.sweep import Arithmetic
from jaxgate.layers.moments import at_least_float32
from jaxgate.runs.compiled import SharedProgram
from jaxgate.runs.records import Predictions
from jaxgate.runs.shapes import Score

Batch = Mapping[str, Array]
"""The arrays "image" and "label", with one row for each example."""


class _Answers(NamedTuple):
    """One batch's part of `Predictions`."""

    predicted: Int[Array, " batch"]
    in_top5: Bool[Array, " batch"]
    losses: Float[Array, " batch"]
    total_loss: Float[Array, ""]


@dataclass(frozen=True)
class Evaluation:
    """One network's scores on a split, and the answers that they come from."""

    score: Score
    predictions: Predictions


def _answer(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> _Answers:
    chex.assert_shape(logits, (len(labels), None))
    classes = jnp.arange(logits.shape[-1])
    targets = jax.nn.one_hot(labels, len(classes))
    losses = jnp.where(labels != NO_LABEL, optax.softmax_cross_entropy(logits, targets), 0)
    finite = jnp.isfinite(logits).all(-1)
    # A tie goes to the lower class, as it does in argmax.
    own = (logits * targets).sum(-1, keepdims=True)
    ahead = (logits > own) | ((logits == own) & (classes < labels[:, None]))
    return _Answers(
        predicted=jnp.where(finite, logits.argmax(-1), -1),
        in_top5=finite & (ahead.sum(-1) < 5),
        losses=losses,
        total_loss=losses.sum(),
    )


def _batches(split: Split, batch_size: int, layout: Layout) -> Iterator[Batch]:
    """Every example once, the same for each lane. The last batch is padded with unlabelled copies."""
    batch_size += -batch_size % layout.data_shards
    share = LocalShare(layout, batch_size)

    def for_each_lane(column: np.ndarray) -> Array:
        return share.assemble(np.broadcast_to(column, (len(share.lanes), *column.shape)))

    for start in range(0, len(split), batch_size):
        wanted = start + share.positions
        indices = np.minimum(wanted, len(split) - 1)
        labels = np.where(wanted < len(split), split.labels[indices], NO_LABEL).astype(np.int32)
        yield {"image": for_each_lane(split.images(indices)), "label": for_each_lane(labels)}


def _evaluation(batches: list[_Answers], labels: Int[np.ndarray, " examples"]) -> Evaluation:
    counted = labels != NO_LABEL

    def column(name: str) -> np.ndarray:
        return np.concatenate([getattr(batch, name) for batch in batches])[: len(labels)][counted]

    answers = Predictions(labels[counted], column("predicted"), column("in_top5"), column("losses"))
    right = answers.predicted == answers.labels
    examples_by_class = np.bincount(answers.labels)
    present = examples_by_class > 0
    recalls = np.bincount(answers.labels, right)[present] / examples_by_class[present]
    total_loss = sum(float(batch.total_loss) for batch in batches)
    score = Score(
        accuracy=float(right.mean()),
        loss=total_loss / len(right) if np.isfinite(total_loss) else None,
        examples=len(right),
        top5_accuracy=float(answers.in_top5.mean()),
        balanced_accuracy=float(recalls.mean()),
    )
    return Evaluation(score, answers)


@dataclass(frozen=True)
class Scorer:
    """Scores one model's variables. It compiles once for each layout."""

    model: nn.Module
    preprocessing: Preprocessing
    batch_size: int
    fast_paths: bool
    with_mirror: bool = False  # averages an image's logits with those of its mirror image
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    _steps: dict[Layout, jax.stages.Wrapped] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, model: nn.Module, preprocessing: Preprocessing, train: TrainConfig) -> "Scorer":
        """The scorer that a run's `train` section asks for."""
        batch_size = train.eval_batch_size or train.batch_size
        return cls(
            model, preprocessing, batch_size, train.fast_paths, train.score_with_mirror, Arithmetic.of(train)
        )

    def _score_batch(self, layout: Layout, variables: Variables, batch: Batch) -> _Answers:
        x = self.preprocessing.normalise(batch["image"])
        if self.with_mirror:
            # Each image stays beside its mirror image, so that a sharded batch is not moved between devices.
            x = jnp.stack([x, x[:, :, ::-1]], 1).reshape(-1, *x.shape[1:])
        classify: Callable[[Array], PyTree] = partial(self.model.apply, variables, train=False)
        fast = self.fast_paths and layout.keeps_batch_whole
        logits = at_least_float32(call_with_fast_forms(classify, x, fast, layout.on_cpu))
        if self.with_mirror:
            logits = logits.reshape(len(x) // 2, 2, -1).mean(1)
        return _answer(logits, batch["label"])

    def evaluate(self, variables: Sequence[Variables], split: Split, layout: Layout) -> list[Evaluation]:
        """Scores every example of `split` with each of `variables`: host arrays, at most one for a lane."""
        if layout not in self._steps:
            self._steps[layout] = sweep.lift(
                partial(self._score_batch, layout), layout, arithmetic=self.arithmetic
            )
        step, placed = (
            SharedProgram(self._steps[layout], layout, self.arithmetic),
            sweep.place(variables, layout),
        )
        answers = [step(placed, batch) for batch in _batches(split, self.batch_size, layout)]
        return [_evaluation(lane, split.labels) for lane in sweep.fetch(answers, layout, len(variables))]
