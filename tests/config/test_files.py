import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import InputError
from jaxgate.config import Config, load_config
from jaxgate.config.files import load_document
from jaxgate.config.tables import parse_override
from jaxgate.config.validation import known_keys

TEXT = '# café\nbase = "digits"\nseeds = [3, 1]\n\n[optimizer]\nlearning_rate = 1e-3\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "run.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    config = load_config(tmp_path / "run.toml")
    assert (config.seeds, config.optimizer.learning_rate, config.model.name) == ((3, 1), 0.001, "resnet8")


def test_overrides_win_and_are_typed():
    config = load_config(
        "digits", ["seeds=3", "optimizer.learning_rate=.5", "data.source=2024", "data.flip=True"]
    )
    assert (config.seeds, config.optimizer.learning_rate, config.data.source, config.data.flip) == (
        (0, 1, 2),
        0.5,
        "2024",
        True,
    )
    assert (
        load_config("iebn_resnet164_cifar100", ["model.stats_group_size=none"]).model.stats_group_size is None
    )


def test_an_override_replaces_the_base_and_keeps_what_the_file_sets(tmp_path):
    config = load_config({"base": "cifar10_fast", "seeds": 3}, ["train.epochs=2", "base=digits"])
    assert config == load_config("digits", ["seeds=3", "train.epochs=2"])
    (tmp_path / "study.toml").write_text('base = "cifar10_fast"\n[arms.plain]\n')
    derived = load_document({"base": str(tmp_path / "study.toml"), "seeds": 3}, {"base": "digits"})
    assert derived == load_document("digits", {"seeds": 3, "arms": {"plain": {}}})


def test_a_stored_config_loads_again(tmp_path):
    config = load_config("iebn_resnet34_imagenet")
    (tmp_path / "config.json").write_text(config.model_dump_json())
    assert load_config(tmp_path / "config.json").model_dump() == config.model_dump()


@given(
    st.one_of(
        st.integers(-(2**40), 2**40), st.floats(-1e30, 1e30), st.booleans(), st.lists(st.integers(0, 9))
    )
)
def test_override_values_round_trip(value):
    assert parse_override(f"a.b={json.dumps(value)}") == ("a.b", value)


@given(st.sampled_from(known_keys(Config)), st.text("0123456789-.e[]{}=,\"' naif", max_size=8))
def test_any_override_gives_a_config_or_an_error_that_names_the_key(key, text):
    try:
        assert isinstance(load_config({}, [f"{key}={text}"]), Config)
    except InputError as error:
        assert key.partition(".")[0] in str(error)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.learning_rte=1", "Did you mean 'optimizer.learning_rate'"),
        ("trian.epochs=1", "Did you mean 'train.epochs'"),
        ("epochs=1", "Did you mean 'train.epochs'"),
        ("train.epochs=0", "train.epochs.*greater than or equal to 1"),
        ("train.epochs=true", "not true or false"),
        ("optimizer.learning_rate=nan", "finite"),
        ("model.alpha=1", "greater than 1"),
        ("model.stats_group_size=5", "does not divide the batch"),
        ("seeds=[1,1]", "no seed twice"),
        ("seeds=99999999999", "count from 1"),
        ("train.epochs", "not an override"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(InputError, match=message):
        load_config("digits", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seeds = 1\n[train\n", "line 2"),
        (b'data.source = "C:\\Users"', "single quotes"),
        (b"\n# caf\xe9", "line 2: not UTF-8"),
        (b'base = "run.toml"', "loop"),
        (b"a = " + b"[" * 5000 + b"]" * 5000, "nested deeper"),
        (b"#" * 2**21, "larger than the limit"),
    ],
    ids=range(6),
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "run.toml")


@pytest.mark.parametrize("count", [3, 3.0, "3"])
def test_a_count_of_seeds_is_read_like_any_other_number(count):
    assert load_config({"seeds": count}).seeds == (0, 1, 2)
