"""Runs the studies in findings/, and copies their small records there as they grow.

Those records have no checkpoint and no path of this machine. On another machine, the same command goes on
from them, and trains only the seeds that had not ended.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import jaxgate

FINDINGS = Path(__file__).parents[1] / "findings"
IN_ORDER = ("iebn", "quotient", "cbam", "attention")
DESCRIPTIONS = ("study.json", "config.json", "arms/**/run.json")
RESULTS = ("arms/**/records/[0-9]*.json", "arms/**/records/*.predictions.npz")
SECONDS_BETWEEN_COPIES = 60


def copy_small_records(source: Path, target: Path, data: Path) -> None:
    """Copies a study's records, with the data set's public name in place of its path."""

    def destination(file: Path) -> Path:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return copy

    own_path = json.dumps(str(data))[1:-1]
    for file in (file for pattern in DESCRIPTIONS for file in source.glob(pattern)):
        if file.parent.name != "records":  # spare copies are made again
            destination(file).write_text(file.read_text().replace(own_path, "tfds:cifar10"))
    for file in (file for pattern in RESULTS for file in source.glob(pattern)):
        shutil.copyfile(file, destination(file))


def run_study(name: str, data: Path, work: Path, overrides: list[str]) -> int:
    """Runs one study from the copy of jaxgate in `work`, and returns its exit status."""
    kept, out = FINDINGS / name, work / "studies" / name
    shutil.copytree(kept, out, dirs_exist_ok=True)  # another machine may have added to the records
    study = f"findings/{name}/study.toml"
    (work / study).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(kept / "study.toml", work / study)
    command = [
        sys.executable,
        "-m",
        "jaxgate",
        "study",
        study,
        f"data.source={data}",
        *overrides,
        "--out",
        out,
    ]
    with subprocess.Popen(command, cwd=work) as process:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_BETWEEN_COPIES)
            copy_small_records(out, kept, data)
    return process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10 as PNG class folders; see docs/findings.md")
    parser.add_argument("work", type=Path, help="a folder for the checkpoints, outside the repository")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as workers=2")
    arguments = parser.parse_args()
    data, work = arguments.data.resolve(), arguments.work.resolve()

    # The studies take hours, so they run from a copy that later edits do not touch, and at low priority.
    package = Path(jaxgate.__file__).parent
    if not (work / "jaxgate").exists():
        shutil.copytree(package, work / "jaxgate")
        shutil.copytree(FINDINGS.with_name("configs"), work / "configs")
    os.nice(19)
    for name in IN_ORDER:
        if status := run_study(name, data, work, arguments.overrides):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
