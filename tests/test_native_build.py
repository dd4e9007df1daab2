"""Building and caching the C++ kernels. A one-line source stands in for theirs, which is slow to build."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxgate._kernels import build

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts the builds so far."""
    log, compiler = tmp_path / "calls", tmp_path / "my compiler"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", f'"{compiler}"')
    monkeypatch.setenv("JAXGATE_CACHE", str(tmp_path / "cache é"))
    monkeypatch.delenv("JAXGATE_NATIVE", raising=False)
    monkeypatch.setattr(build, "_MAIN", tmp_path / "kernels.cc")
    build._MAIN.write_text('#include "answer.h"\nextern "C" int answer() { return ANSWER; }')
    (tmp_path / "answer.h").write_text("#define ANSWER 1")
    return lambda: log.read_text().count("-shared") if log.exists() else 0


def test_callers_share_one_build_until_a_header_or_the_target_changes(builds, tmp_path, monkeypatch):
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: build.open_library().answer(), range(3))) == [1, 1, 1]
    assert builds() == 1
    (tmp_path / "answer.h").write_text("#define ANSWER 2")
    assert build.open_library().answer() == 2
    compiler = tmp_path / "my compiler"
    compiler.write_text(compiler.read_text().replace("c++", "c++ -DANOTHER_CPU"))
    assert build.open_library().answer() == 2 and builds() == 3


def test_a_damaged_library_is_built_again(builds, tmp_path):
    build.open_library()
    (library,) = tmp_path.rglob("*.so")
    whole = library.read_bytes()
    library.unlink()  # the loaded copy must stay whole
    library.write_bytes(whole[:1000])
    assert build.open_library().answer() == 1 and builds() == 2
    assert library.read_bytes() == whole


def test_a_library_in_another_users_cache_is_never_loaded(builds, tmp_path, monkeypatch):
    build.open_library()
    (tmp_path / "cache é").chmod(0o777)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    library = build.open_library()
    assert library.answer() == 1 and builds() == 2 and "cache é" not in library._name


def test_a_library_that_others_could_have_changed_is_built_again(builds, tmp_path):
    build.open_library()
    (tmp_path / "cache é" / "kernels").chmod(0o777)
    assert build.open_library().answer() == 1 and builds() == 2


def test_a_cache_that_cannot_be_written_is_done_without(builds, tmp_path):
    (tmp_path / "cache é").write_text("a file")
    assert build.open_library().answer() == 1


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "no-such-compiler"), ("c++ -Danswer=7", "error"), ('"', "quot")],
)
def test_a_failed_build_is_a_warning_that_names_the_cause(builds, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(build.jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(build.log, "handlers", [caplog.handler])
    assert not build.load.__wrapped__()
    assert cause in caplog.text and "slower" in caplog.text


@pytest.mark.parametrize(("backend", "setting"), [("cpu", "0"), ("gpu", "1"), ("tpu", "1")])
def test_nothing_is_built_for_an_accelerator_or_when_switched_off(builds, monkeypatch, backend, setting):
    monkeypatch.setenv("JAXGATE_NATIVE", setting)
    monkeypatch.setattr(build.jax, "default_backend", lambda: backend)
    assert not build.load.__wrapped__() and not builds()
