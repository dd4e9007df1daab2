"""Builds the records of small studies, without training."""

import csv
from html.parser import HTMLParser

import numpy as np
import pytest

from jaxgate._io.storage import FORMAT, write_json
from jaxgate.report import write_report


def noisy(mean, seeds, spread=0.01, seed=0):
    """Scores whose mean is exactly `mean`."""
    noise = np.random.default_rng(seed).normal(0, spread, seeds)
    return (mean + noise - noise.mean()).tolist()


def make_record(scores, looks=None, metric="rmse", direction="minimize", margin=0.05, **fields):
    """A study of an objective, in which every other arm faces the first."""
    baseline, *candidates = scores
    looks = looks or [len(scores[baseline])]
    pairs = [
        {"candidate": name, "reference": baseline, "kind": "baseline", "task": None} for name in candidates
    ]
    protocol = {"metric": metric, "direction": direction, "margin": margin, "seeds": list(range(looks[-1]))}
    protocol |= {
        "looks": looks,
        "comparisons": pairs,
        "tuning": {},
        "guards": {},
        "paired": True,
        "step_down": True,
    }
    arms = [
        {
            "name": name,
            "role": "baseline" if name == baseline else "candidate",
            "against": None if name == baseline else baseline,
            "run": f"arms/{name}",
            "trials": [],
            "chosen": {},
            "rivals": [],
            "setup": {},
            "seeds_run": len(values),
            "scores": [{"seed": seed, "metrics": {metric: value}} for seed, value in enumerate(values)],
        }
        for name, values in scores.items()
    ]
    return {
        "format": FORMAT,
        "name": "example",
        "description": "",
        "scored_by": "objective",
        "seeds": list(range(max(map(len, scores.values())))),
        "margin": margin,
        "target_accuracy": None,
        "tuning_seeds": [1_000_000],
        "command": None,
        "config": {},
        "arms": arms,
        "complete": True,
        "protocol": protocol,
        "registrations": [
            {"date": "2030-01-02T03:04:05+00:00", "protocol": protocol, "looks": [], "before_scores": True}
        ],
        "warnings": [],
    } | fields


def report(folder, record):
    write_json(folder / "study.json", record)
    return write_report(folder)


def assert_holds(now, before):
    """Every stored field is still there, with its value."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert_holds(now[key], value)
    elif isinstance(before, list):
        for item_now, item_before in zip(now, before, strict=True):
            assert_holds(item_now, item_before)
    else:
        assert now == (pytest.approx(before, rel=1e-9) if isinstance(before, float) else before)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_page(folder):
    """The page's tags, and its text."""
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = text.append
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    return tags, " ".join(text)
