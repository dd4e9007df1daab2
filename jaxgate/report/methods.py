"""A study's methods.md: a paper's methods section, which states only what the study's records hold."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from jaxgate._types import Json
from jaxgate.report import wording
from jaxgate.report.markup import markdown_text
from jaxgate.report.metrics import Units
from jaxgate.report.results import ArmResult, StudyResults
from jaxgate.report.wording import counted, list_numbers, series

_HOW_TO_USE = "<!-- jaxgate rewrites this file with each report. Copy it before you edit it. -->"
_SAFE_AS_CODE = re.compile(r'[\w .,:=/+()\[\]{}"-]+')
# By the name under which the text cites it, the rest of each reference.
_WORKS = {
    "Alpaydin and Kaynak, 1998": "Optical Recognition of Handwritten Digits. UCI Machine Learning Repository",
    "Berger, 1982": "Multiparameter hypothesis testing and acceptance sampling. Technometrics 24(4)",
    "Bradbury et al., 2018": "JAX: composable transformations of Python+NumPy programs. Software",
    "DeVries and Taylor, 2017": "Improved Regularization of Convolutional Neural Networks with Cutout. "
    "arXiv:1708.04552",
    "He et al., 2016a": "Deep Residual Learning for Image Recognition. arXiv:1512.03385",
    "He et al., 2016b": "Identity Mappings in Deep Residual Networks. arXiv:1603.05027",
    "Holm, 1979": "A simple sequentially rejective multiple test procedure. Scandinavian Journal of "
    "Statistics 6(2)",
    "Hu et al., 2018": "Squeeze-and-Excitation Networks. arXiv:1709.01507",
    "Huang et al., 2017": "Densely Connected Convolutional Networks. arXiv:1608.06993",
    "Ioffe and Szegedy, 2015": "Batch Normalization. arXiv:1502.03167",
    "Jennison and Turnbull, 1989": "Interim analyses: the repeated confidence interval approach. Journal of "
    "the Royal Statistical Society B 51(3)",
    "Jordan et al., 2024": "Muon: An optimizer for hidden layers in neural networks",
    "Kapila et al., 2024": "CNNtention: Can CNNs do better with Attention? arXiv:2412.11657",
    "Kim and DeMets, 1987": "Design and analysis of group sequential tests based on the type I error "
    "spending rate function. Biometrika 74(1)",
    "Kingma and Ba, 2015": "Adam: A Method for Stochastic Optimization. arXiv:1412.6980",
    "Krizhevsky, 2009": "Learning Multiple Layers of Features from Tiny Images. Technical report",
    "Liang et al., 2020": "Instance Enhancement Batch Normalization. arXiv:1908.04008",
    "Loshchilov and Hutter, 2019": "Decoupled Weight Decay Regularization. arXiv:1711.05101",
    "Maurer and Bretz, 2013": "Multiple testing in group sequential trials using graphical approaches. "
    "Statistics in Biopharmaceutical Research 5(4)",
    "Quotient Network, 2025": "arXiv:2506.00992",
    "Schuirmann, 1987": "A comparison of the two one-sided tests procedure and the power approach for "
    "assessing the equivalence of average bioavailability. Journal of Pharmacokinetics and "
    "Biopharmaceutics 15(6)",
    "Sellam et al., 2022": "The MultiBERTs: BERT Reproductions for Robustness Analysis. arXiv:2106.16163",
    "Welch, 1947": "The generalization of 'Student's' problem when several different population variances "
    "are involved. Biometrika 34(1-2)",
    "Woo et al., 2018": "CBAM: Convolutional Block Attention Module. arXiv:1807.06521",
    "Xie et al., 2017": "Aggregated Residual Transformations for Deep Neural Networks. arXiv:1611.05431",
    "Zhang et al., 2018": "mixup: Beyond Empirical Risk Minimization. arXiv:1710.09412",
}


def code(value: Json) -> str:
    """A name or a setting's value, as code where that is safe, and otherwise as escaped text."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"`{text}`" if _SAFE_AS_CODE.fullmatch(text) else markdown_text(text)


def _assignments(settings: Mapping[str, Json]) -> list[str]:
    return [f"{code(key)} = {code(value)}" for key, value in settings.items()]


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}." for item in items)


def _facts(arm: ArmResult) -> dict[str, list[str]]:
    """By section."""
    setup = arm["setup"]
    facts = {section: list(phrases) for section, phrases in setup.get("facts", {}).items()}
    facts.setdefault("Training", []).extend(_assignments(setup.get("settings", {})))
    for environment in setup.get("environments", ()):
        if versions := environment["versions"]:
            facts.setdefault("Software", []).append(_versions(versions))
    return facts


def _versions(versions: Mapping[str, str]) -> str:
    return markdown_text(", ".join(f"{name} {version}" for name, version in versions.items()))


def _arms(results: StudyResults, own_facts: dict[str, list[str]]) -> Iterator[str]:
    items = []
    for arm in results["arms"]:
        role = f"a control of {code(arm['against'])}" if arm["role"] == "control" else f"a {arm['role']}"
        size = [] if arm["parameters"] is None else [f"It has {arm['parameters']:,} parameters"]
        items.append(". ".join([f"{code(arm['name'])} is {role}", *own_facts[arm["name"]], *size]))
    yield f"We report on {counted(len(items), 'arm')}:"
    yield _bullets(items)


def _search(arm: ArmResult, from_ranges: bool) -> str:
    def values_of(key: str) -> str:
        values = [trial["values"][key] for trial in arm["trials"]]
        if from_ranges and all(type(value) in (int, float) for value in values):
            return f"from {code(min(values))} to {code(max(values))}"
        return "= " + ", ".join(dict.fromkeys(map(code, values)))

    tried = "; ".join(f"{code(key)} {values_of(key)}" for key in arm["chosen"])
    text = f"{code(arm['name'])} tried {counted(len(arm['trials']), 'point')} ({tried})"
    text += f", and kept {series(_assignments(arm['chosen']))}"
    if rivals := arm["rivals"]:
        ran = sum(bool(rival["scores"]) for rival in rivals)
        text += (
            f". It could not rule out {counted(len(rivals), 'other point')}, of which {ran} ran on test seeds"
        )
    return text


def _tuning(results: StudyResults) -> Iterator[str]:
    plan, arms = results["protocol"]["tuning"], [arm for arm in results["arms"] if arm["chosen"]]
    if not any(arm["trials"] for arm in arms):
        yield "jaxgate tuned no arm."
        yield _bullets(f"{code(arm['name'])} had {series(_assignments(arm['chosen']))}" for arm in arms)
        return
    seeds = results["tuning_seeds"]
    trials = sum(len(trial.get("scores", seeds)) for arm in arms for trial in arm["trials"])
    sentences = [
        f"Each arm kept the settings with the best mean validation {markdown_text(Units.of(results).name)}.",
        f"Every point was scored on {counted(plan.get('seeds', len(seeds)), 'seed')} that no final run used.",
    ]
    if plan.get("race"):
        sentences.append(
            f"Those that were not shown to trail their arm's leader raced on, for up to {plan['race']} "
            "more. Any that remained in doubt were carried into the test, as described below."
        )
    if plan.get("trials"):
        how = "spread evenly over its ranges" if plan.get("ranges") else "drawn at random from its grid"
        sentences.append(f"Each arm's first {plan['trials']} points were {how}.")
    if plan.get("widen"):
        sentences.append(f"A grid could grow up to {counted(plan['widen'], 'time')} past an edge that won.")
    yield " ".join([*sentences, f"That made {trials} tuning trials in all."])
    yield _bullets(_search(arm, bool(plan.get("ranges"))) for arm in arms)


def _rule(results: StudyResults) -> Iterator[str]:
    protocol, units, rows = results["protocol"], Units.of(results), results["comparisons"]
    looks, family = protocol["looks"], sum(row["task"] is None for row in rows)
    pairing = (
        f"Scores were paired by seed, and the seeds were {markdown_text(list_numbers(results['seeds']))}."
    )
    yield (
        f"The metric was {markdown_text(units.name)}, where {wording.better_way(protocol['direction'])} is "
        "better. " + (pairing if protocol["paired"] else "Runs were not paired.")
    )
    if not rows:
        return
    test = "paired t tests" if protocol["paired"] else "Welch's t tests (Welch, 1947)"
    sentences = [
        f"Differences were tested with two-sided {test}, at 5% over {counted(family, 'comparison')}."
    ]
    if family > 1:
        sentences.append("Each began with an equal share of that level.")
        work = "Holm, 1979" if len(looks) == 1 else "Maurer and Bretz, 2013"
        sentences += [f"One that was shown passed its share on to the others ({work})."] * protocol[
            "step_down"
        ]
    if len(looks) > 1:
        sentences.append(
            f"There were planned looks after {list_numbers(looks)} seeds. By n seeds, the share (n / "
            f"{looks[-1]})² of the level was spent (Kim and DeMets, 1987). Each look gave a repeated "
            "confidence interval (Jennison and Turnbull, 1989), and a comparison stopped at its first "
            "verdict."
        )
    if results["margin"]:
        how = "two one-sided tests (Schuirmann, 1987)" if protocol["step_down"] else "that interval"
        sentences.append(
            f"Equivalence within a margin of {units.margin(results['margin'])} was shown by {how}."
        )
    if family < len(rows):
        sentences.append(
            "The overall difference is the mean of the tasks' differences, with Satterthwaite's degrees of "
            "freedom. Where the seeds' means over the tasks varied more than that allows, those means were "
            "tested. The tasks' own verdicts were a second family, with a level of 5% of its own."
        )
    if any(row["low"] is None for row in rows):
        sentences.append(
            "Where there is no interval, an exact sign test decided, with a failed run as a loss."
        )
    yield " ".join(sentences)
    yield wording.coverage(
        results
    ) + " As all of those tests must pass, they need no correction (Berger, 1982)." * bool(
        protocol["tuning"].get("race") and any(arm["trials"] for arm in results["arms"])
    )
    if any(row["images_low"] is not None for row in rows):
        yield (
            "A second interval, which decided no verdict, also treats the test images as a sample, by a "
            "bootstrap (Sellam et al., 2022)."
        )


def _effects(results: StudyResults) -> Iterator[str]:
    units, items = Units.of(results), []
    for row in results["comparisons"]:
        pair = f"{code(row['candidate'])} against {code(row['reference'])}"
        item = f"{pair} {markdown_text(wording.on_task(row))}".rstrip()
        item += f": {row['verdict']} after {counted(row['seeds'], 'seed')}"
        item += ", and not finished" * (not row["finished"])
        if row["mean"] is not None:
            item += f". The difference was {units.difference(row['mean'])}{' points' * units.percent}"
            item += f" (interval: {units.interval(row['low'], row['high'])})" * (row["low"] is not None)
        items += [item, *(markdown_text(guard["sentence"]).removesuffix(".") for guard in row["guards"])]
    yield _bullets(items)


def _departures(results: StudyResults) -> Iterator[str]:
    first = results["registrations"][0] if results["registrations"] else None
    if first is None or first["date"] is None:
        yield "The records do not say when the protocol was fixed."
    elif not first["before_scores"]:
        yield (
            f"The protocol was recorded on {first['date'][:10]}, when the scores were first judged. The "
            "records do not show whether it was chosen before they were seen."
        )
    elif results["exploratory"]:
        yield f"The earliest protocol in the records is from {first['date'][:10]}."
    else:
        yield f"The protocol was recorded on {first['date'][:10]}, before the study had any test score."
    yield markdown_text(wording.exploratory_notice(results))
    if results["warnings"]:
        yield "jaxgate gave these warnings:"
        yield _bullets(markdown_text(warning).removesuffix(".") for warning in results["warnings"])


def write_methods(results: StudyResults) -> str:
    """A fact that holds for every arm goes in its section, and any other beside its arm."""
    facts = {arm["name"]: _facts(arm) for arm in results["arms"]}
    first, *others = facts.values()
    shared = {
        section: [
            fact for fact in first.get(section, ()) if all(fact in each.get(section, ()) for each in others)
        ]
        for section in ("Data", "Training", "Software", "Hardware")
    }
    own = {
        name: [fact for section, phrases in each.items() for fact in phrases if fact not in shared[section]]
        for name, each in facts.items()
    }
    if results["registrations"] and (versions := results["registrations"][-1].get("versions")):
        shared["Software"].append(f"The protocol was recorded with {_versions(versions)}")
    sections: dict[str, Iterable[str]] = {
        "Arms": _arms(results, own),
        "Data": [_bullets(shared["Data"])],
        "Training": [_bullets(shared["Training"])],
        "Tuning": _tuning(results),
        "Seeds and stopping rule": _rule(results),
        "Effects": _effects(results),
        "Protocol and departures from it": _departures(results),
        "Software": [_bullets(shared["Software"])],
        "Hardware": [_bullets(shared["Hardware"])],
    }
    text = f"# Methods: {markdown_text(results['name'])}\n\n{_HOW_TO_USE}\n"
    for title, paragraphs in sections.items():
        if body := "\n\n".join(filter(None, paragraphs)):
            text += f"\n## {title}\n\n{body}\n"
    cited = _bullets(f"{work}. {rest}" for work, rest in _WORKS.items() if f"({work})" in text)
    return text + f"\n## References\n\n{cited}\n" * bool(cited)
