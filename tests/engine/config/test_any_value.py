"""Whatever a key is set to, the run either trains or stops with a message."""

import dataclasses
import tempfile
from contextlib import chdir

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf.errors import OmegaConfBaseException

from halfstep import engine
from halfstep.data.errors import DataError
from halfstep.engine.config.checks import settle
from halfstep.engine.config.cli import GROUPS, explain, load_config
from halfstep.engine.config.keys import typed, types_of_keys
from halfstep.engine.config.overrides import with_files_read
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


def overrides_for(photos, chosen):
    usual = [*tiny_run(photos, "run"), "precision=fp32", "train.max_steps=1"]
    if any("synthetic" in key for key in chosen):
        usual += ["data=synthetic", "data.root=null"]
    return list(
        ({each.partition("=")[0]: each for each in usual} | {key: f"{key}={chosen[key]}" for key in chosen}).values()
    )


def check(photos, chosen):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        try:
            result = engine.train(overrides_for(photos, chosen))
        except (engine.UserError, DataError) as error:
            message = str(error)
        else:
            assert result is None or (result["steps"] >= 1 and 0 <= result["top1"] <= 100), chosen
            return
    assert 1 <= len(message.splitlines()) <= 3, chosen
    assert "Traceback" not in message


def with_value(settings, key, value):
    name, _, rest = key.partition(".")
    return settings | {name: with_value(settings[name], rest, value) if rest else value}


SETTING = st.sampled_from(sorted(KINDS)).flatmap(lambda key: st.tuples(st.just(key), st.sampled_from(values_of(key))))


@settings(max_examples=15)
@given(st.lists(SETTING, min_size=1, max_size=2))
def test_any_settings_run_or_get_a_message(photos, chosen):
    check(photos, dict(chosen))


@pytest.mark.sweep
@pytest.mark.parametrize("key", sorted(KINDS.keys() - set(GROUPS)))
def test_every_value_is_settled_or_gets_a_message_and_the_last_that_is_settled_runs(photos, key):
    usual, accepted, messages = dataclasses.asdict(load_config(overrides_for(photos, {}))), [], []
    for value in ["null", *VALUES.get(KINDS[key], VALUES[list])]:  # the most extreme come last
        try:  # as Hydra would apply it, without composing the groups again
            (override,) = OverridesParser.create().parse_overrides(with_files_read([f"{key}={value}"]))
            settle(typed(with_value(usual, key, override.value())))
            accepted.append(value)
        except (engine.UserError, HydraException, OmegaConfBaseException) as error:
            messages.append(explain(error))
    assert all(len(message.splitlines()) == 1 for message in messages)
    for value in accepted[-1:]:
        check(photos, {key: value})
