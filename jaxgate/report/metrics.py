"""What a metric's name says: whether more is better, its default margin, and how it is written."""

import math
import re
from dataclasses import dataclass
from typing import Self

from jaxgate.report.results import StudyResults
from jaxgate.stats.stopping import Direction

DEFAULT_MARGIN = 0.005  # for accuracies between 0 and 1, and for nothing else
_ACCURACY = "accuracy acc"
_HIGHER = (
    f"{_ACCURACY} auc auroc auprc f1 precision recall map iou miou dice bleu rouge psnr ssim ndcg mrr r2 "
    "reward return success throughput speedup fps"
)
_LOWER = (
    "loss error err perplexity ppl mse rmse mae mape nll logloss entropy bpc bpb wer cer fid ece brier "
    "regret latency time runtime duration seconds ms memory cost"
)
_IN_PROSE = {"top5_accuracy": "top-5 accuracy", "balanced_accuracy": "balanced accuracy"}
_MOST_DECIMALS = 7
_LARGEST_IN_FULL = 1e9


def words_in(name: str) -> set[str]:
    """Of a metric or a column, such as "val/top1Acc"."""
    spaced = re.sub("(?<=[a-z0-9])(?=[A-Z])", " ", name).casefold()
    return {*re.findall("[a-z]+", spaced), *re.findall("[a-z0-9]+", spaced)}


def direction_of(metric: str) -> Direction | None:
    """None if the name is not well known, or if its words disagree, as in "time_to_accuracy".

    >>> [direction_of(name) for name in ("metrics.val_loss", "top1Acc", "f1_score", "score", "sharpness")]
    ['minimize', 'maximize', 'maximize', 'maximize', None]
    """
    words = words_in(metric)
    higher, lower = (not words.isdisjoint(known.split()) for known in (_HIGHER, _LOWER))
    if higher == lower:
        return "maximize" if words - {"metrics", "test", "val", "validation", "eval"} == {"score"} else None
    if not words.isdisjoint(("neg", "negative", "drop", "gap", "reduction", "per")):  # they may turn it round
        return None
    return "maximize" if higher else "minimize"


def is_accuracy(metric: str) -> bool:
    """Whether the name is that of an accuracy."""
    return direction_of(metric) == "maximize" and not words_in(metric).isdisjoint(_ACCURACY.split())


@dataclass(frozen=True)
class Units:
    """Writes an accuracy between 0 and 1 in percent and points, and any other metric in its own units.

    >>> Units.for_metric("accuracy", True, resolution=0.005).difference(-0.00001)
    '+0.00'
    >>> Units.for_metric("rmse", False, resolution=0.05).interval(-0.1234, 0.02)
    '-0.123 to +0.020'

    Attributes:
      name: the metric, in prose.
      percent: whether values are multiplied by 100.
      decimals: the digits after the point.
    """

    name: str
    percent: bool
    decimals: int

    @classmethod
    def for_metric(cls, metric: str, shares: bool, resolution: float) -> Self:
        """Chooses the units and digits.

        Args:
          metric: the metric's key.
          shares: whether every score lies between 0 and 1.
          resolution: the smallest size that should show two digits, such as the margin.
        """
        if shares and is_accuracy(metric):
            return cls(_IN_PROSE.get(metric, metric), percent=True, decimals=2)
        return cls(metric, percent=False, decimals=max(0, 1 - math.floor(math.log10(resolution))))

    @classmethod
    def of(cls, results: StudyResults, metric: str | None = None) -> Self:
        """The units that show a study's margin and the spread of its arms, in its metric or in `metric`."""
        arms, margin = results["arms"], results["margin"]
        sizes = [size for size in (margin, *(arm["spread"] for arm in arms)) if size]
        sizes = sizes or [abs(arm["mean"]) / 100 for arm in arms if arm["mean"]] or [0.01]
        resolution = max(min(sizes), (margin or max(sizes)) / 1000)
        return cls.for_metric(metric or results["protocol"]["metric"], results["shares"], resolution)

    @property
    def scale(self) -> int:
        """What a value is multiplied by when it is shown."""
        return 100 if self.percent else 1

    def score(self, value: float | None) -> str:
        """A score or a spread, with no unit. None is "-"."""
        return self._write(value, sign="")

    def difference(self, value: float | None) -> str:
        """A difference, with its sign and no unit. None is "-"."""
        return self._write(value, sign="+")

    def end(self, value: float | None, sign: str = "+") -> str:
        """An interval's end. It is never rounded to zero, because a verdict turns on its side of zero."""
        written = self._write(value, sign)
        return f"{self.scale * value:{sign}.1g}" if value and not float(written) else written

    def interval(self, low: float | None, high: float | None) -> str:
        """Such as "-0.10 to +0.25", or "-" where there is none."""
        return "-" if low is None else f"{self.end(low)} to {self.end(high)}"

    def margin(self, value: float | None) -> str:
        """A margin as it was set, with "points" after it for an accuracy."""
        if value is None:
            return "none"
        number = f"{self.scale * value:g}"
        return f"{number} point{'' if number == '1' else 's'}" if self.percent else number

    def _write(self, value: float | None, sign: str) -> str:
        if value is None:
            return "-"
        shown = self.scale * value
        if self.decimals > _MOST_DECIMALS or abs(shown) >= _LARGEST_IN_FULL:
            digits_to_the_resolution = self.decimals + math.floor(math.log10(abs(shown) or 1)) + 1
            return f"{shown:{sign}z.{min(max(digits_to_the_resolution, 2), 12)}g}"
        return f"{shown:{sign}z.{self.decimals}f}"  # "z" drops the minus from a rounded zero
