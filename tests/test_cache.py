import os
import time

import pytest

from jaxgate import InputError
from jaxgate._io.cache import mark_used, prune_cache


def test_the_entries_that_went_unused_for_longest_are_removed_first(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGATE_CACHE", str(tmp_path))
    days_unused = {
        "mine/a": 99,
        "unpacked/old": 30,
        "arrays/used": 20,
        "compiled/b": 9,
        "unpacked/new": 2,
        "arrays/c": 1,
    }
    for name, days in days_unused.items():
        file = tmp_path / name / "file" if name.startswith("unpacked") else tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(1000))
        os.utime(tmp_path / name, (time.time() - 86400 * days,) * 2)
    mark_used(tmp_path / "arrays/used")

    def left_under(limit):
        monkeypatch.setenv("JAXGATE_CACHE_GB", limit)
        prune_cache()
        return {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")}

    assert left_under("") == set(days_unused)
    assert left_under("3.5e-6") == {"mine/a", "arrays/used", "unpacked/new", "arrays/c"}
    assert left_under("0") == {"mine/a", "unpacked/new"}
    with pytest.raises(InputError, match="JAXGATE_CACHE_GB"):
        left_under("lots")
