"""Whatever a key is set to, the run either trains or stops with a message."""

import dataclasses
import tempfile
from contextlib import chdir

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep import engine
from halfstep.data.errors import DataError
from halfstep.engine.config.cli import GROUPS
from halfstep.engine.config.keys import types_of_keys
from halfstep.models.resnet import ARCHITECTURES
from tests.support.runs import SMALL_RESNET, tiny_run

KINDS = types_of_keys() | dict.fromkeys(GROUPS, str)
del KINDS["compile"]  # which takes minutes, and has a test of its own
WRONG_FOR_MOST = ["null", "", "word", "[1]", "{a:1}", "${nowhere}", "???"]
VALUES = {
    int: ["-1", "0", "1", "3", "1.5", str(2**63 - 1), str(10**30)],
    float: ["-1", "0", "1e-300", "0.5", "1", "1e38", "1e300", "inf", "nan"],
    bool: ["true", "false", "2"],
    str: ["1.10", "true", "a/b", "/dev/null/a", "x" * 300, "'a\0b'", "'é ☃'"],
    list: ["[]", "[0,0]", "[1,2]", "[0.5,0.5,0.5]", "[[1,2],[3]]", "[{a:1}]", "[null]", "[a]", "[0,1e12]", "[nan,inf]"],
}


@pytest.fixture(autouse=True)
def _small_resnet(monkeypatch):
    """Wider than the usual one: at 224 px, oneDNN crashes on the gradient of a strided convolution from 8 channels."""
    monkeypatch.setitem(ARCHITECTURES, "resnet18", dataclasses.replace(SMALL_RESNET, stem_width=16))


def values_of(key):
    return [*VALUES.get(KINDS[key], VALUES[list]), *WRONG_FOR_MOST]


def check(photos, chosen):
    needs_it = ["data=synthetic", "data.root=null"] * any("synthetic" in key for key in chosen)
    usual = [*tiny_run(photos, "run"), "precision=fp32", "train.max_steps=1", *needs_it]
    overrides = {each.partition("=")[0]: each for each in usual} | {key: f"{key}={chosen[key]}" for key in chosen}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        try:
            result = engine.train(list(overrides.values()))
        except (engine.UserError, DataError) as error:
            message = str(error)
        else:
            assert result is None or (result["steps"] >= 1 and 0 <= result["top1"] <= 100), chosen
            return
    assert 1 <= len(message.splitlines()) <= 3, chosen
    assert "Traceback" not in message


SETTING = st.sampled_from(sorted(KINDS)).flatmap(lambda key: st.tuples(st.just(key), st.sampled_from(values_of(key))))


@settings(max_examples=25)
@given(st.lists(SETTING, min_size=1, max_size=2))
def test_any_settings_run_or_get_a_message(photos, chosen):
    check(photos, dict(chosen))


@pytest.mark.sweep
@pytest.mark.parametrize("key", KINDS)
def test_every_value_of_every_key_runs_or_gets_a_message(photos, key):
    for value in [*VALUES.get(KINDS[key], VALUES[list]), "null"]:  # the rest are refused for every key alike
        check(photos, {key: value})
