"""Judges a study's comparisons by its protocol's rule."""

from jaxgate._io.storage import Location, as_path
from jaxgate.report.scores import ArmScores, own_scores, read_scores
from jaxgate.runs.studies import LoggedVerdict, Protocol, StudyRecord
from jaxgate.stats import Outcome, StoppingRule


def judge_protocol(protocol: Protocol, arms: dict[str, ArmScores]) -> list[Outcome]:
    """Replays a protocol's looks.

    Args:
      protocol: the looks, margin, direction and comparisons.
      arms: from `read_scores`.

    Returns:
      An outcome for each of the protocol's comparisons, in its order.
    """
    rule = StoppingRule.from_looks(protocol["looks"], protocol["margin"], protocol["direction"])
    pairs = [(pair["candidate"], pair["reference"]) for pair in protocol["comparisons"]]
    return rule.judge(own_scores(protocol, arms), pairs)


def judge_record(folder: Location, record: StudyRecord) -> list[LoggedVerdict]:
    """The verdicts that the report would give, and no more. It is quick, and writes nothing.

    Args:
      folder: the study's folder, which holds the runs that the record names.
      record: the study so far. It need not have been stored.

    Returns:
      A verdict for each of the protocol's comparisons, in its order. All but "inconclusive" are settled.
      A comparison with an arm that the record lacks is inconclusive, with 0 seeds.

    Raises:
      InputError: if a seed that the record counts has no result.
    """
    protocol = record["protocol"]
    arms = read_scores(as_path(folder), record)
    return [
        LoggedVerdict(
            **pair,
            verdict=outcome.word,
            seeds=outcome.seeds,
            mean=outcome.mean,
            low=outcome.low,
            high=outcome.high,
        )
        for pair, outcome in zip(protocol["comparisons"], judge_protocol(protocol, arms), strict=True)
    ]
