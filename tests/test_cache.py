import os
import time

import pytest

from jaxgate import InputError
from jaxgate._io.cache import mark_used, prune_cache


def test_the_entries_that_went_unused_for_longest_are_removed_first(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGATE_CACHE", str(tmp_path))
    days_unused = {
        "arrays/mine": 99,
        "unpacked/old": 30,
        "arrays/used": 20,
        "compiled/b": 9,
        "unpacked/new": 2,
        "arrays/c": 1,
    }
    paths = {name: tmp_path / (name if "mine" in name else f"{name}-{'0' * 32}") for name in days_unused}
    for name, path in paths.items():
        file = path / "file" if name.startswith("unpacked") else path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(1000))
        os.utime(path, (time.time() - 86400 * days_unused[name],) * 2)
    mark_used(paths["arrays/used"])

    def left_under(limit):
        monkeypatch.setenv("JAXGATE_CACHE_GB", limit)
        prune_cache()
        return {name for name, path in paths.items() if path.exists()}

    assert left_under("") == set(days_unused)
    assert left_under("2.5e-6") == {"arrays/mine", "arrays/used", "unpacked/new", "arrays/c"}
    assert left_under("0") == {"arrays/mine", "unpacked/new"}
    with pytest.raises(InputError, match="JAXGATE_CACHE_GB"):
        left_under("lots")
