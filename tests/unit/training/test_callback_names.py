"""A callback's method that would never be called."""

from functools import wraps

import pytest
from stopping import brief

from coachlite import PresetError, load_preset
from coachlite.training.hooks import hooks_of


def method(self, run, subject):
    pass


def load(*names):
    return load_preset(brief(callbacks=[type("Hook", (), dict.fromkeys(names, method))]))


class Misspelt:
    on_evaluation = on_epsiode_end = method


def test_a_misspelt_event_in_a_preset_is_refused():
    told = r"callbacks\.0: \S+:Misspelt\.on_epsiode_end would never be called; did you mean 'on_episode_end'"
    for callback in (f"{__name__}:Misspelt", Misspelt()):
        with pytest.raises(PresetError, match=told):
            load_preset(brief(callbacks=[callback]))


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        (["on_epsiode_end"], "on_episode_end"),
        (["on_epsiode_end", "on_episode_end"], "on_episode_end"),
        (["on_evaluation", "onEpisodeEnd"], "on_episode_end"),
        (["on_evaluation", "_on_episode_end"], "on_episode_end"),
        (["on_evaluation", "episode_end"], "on_episode_end"),
        (["on_episode_end", "on_eval"], "on_evaluation"),
        (["on_episode_end", "on_evaluation_end"], "on_evaluation"),
    ],
)
def test_the_nearest_event_is_named(names, meant):
    with pytest.raises(PresetError, match=f"would never be called; did you mean '{meant}'"):
        load(*names)


@pytest.mark.parametrize("name", ["on_step", "on_episode_start", "on_episode_step", "on_evaluation_start"])
def test_an_event_that_coachlite_lacks_gets_a_warning(name, caplog):
    load("on_episode_end", "on_evaluation", name)
    assert (
        f"Hook.{name} is never called. The hooks are on_episode_end, on_evaluation, on_start" in caplog.text
    )


def test_a_callbacks_own_helpers_and_data_may_have_any_name(caplog):
    class Helped:
        on_episodes = 3

        def on_episode_end(self, run, episode):
            [self.on_episode(each) for each in [episode]]

        def on_episode(self, episode):
            pass

        def episode_end(self):
            pass

    assert len(load_preset(brief(callbacks=[Helped])).callbacks) == 1
    assert "never" not in caplog.text


def old_callback(**methods):
    return type("Hook", (), {"on_evaluation": method, **methods})


@pytest.mark.parametrize(
    ("methods", "meant"),
    [
        ({"on_strat": lambda self, run: None}, "on_start"),
        ({"on_signal": lambda self, run, step, signals: None}, "on_signals"),
        ({"onEnd": method}, "on_end"),
    ],
)
def test_a_slip_in_a_later_hook_is_refused_if_it_has_that_hooks_arguments(methods, meant):
    with pytest.raises(PresetError, match=f"would never be called; did you mean '{meant}'"):
        load_preset(brief(callbacks=[old_callback(**methods)]))


@pytest.mark.parametrize(
    "methods",
    [
        {"on_signal": lambda self, number, frame: None},
        {"on_started": lambda self: None},
        {"on_train_start": lambda self, run: None},
        {"on_start": lambda self: None},
        {"on_start": lambda self, trainer: None},
        {"on_end": lambda self, run: None},
        {"on_end": method, "on_evaluation": wraps(lambda self, run, e: self.on_end(run, e))(lambda *_: None)},
        {"on_signals": staticmethod(lambda number, frame: None)},
    ],
)
def test_a_first_release_callback_with_such_a_method_gets_only_a_warning(methods, caplog):
    callback = old_callback(**methods)
    load_preset(brief(callbacks=[callback]))
    assert f"Hook.{next(iter(methods))} is " in caplog.text
    assert list(hooks_of(callback())) == ["on_evaluation"]


@pytest.mark.parametrize(
    "methods",
    [
        {"on_start": lambda self, _: None},
        {"on_start": lambda self, *args: None},
        {"on_start": lambda self, r: None, "on_evaluation": lambda self, r, e: None},
        {"on_start": classmethod(lambda cls, run, verbose=False: None)},
        {"on_start": lambda self, run: self.inner.on_start(run)},
    ],
)
def test_a_later_hook_may_be_written_in_many_ways(methods, caplog):
    callback = old_callback(**methods)
    load_preset(brief(callbacks=[callback]))
    assert "on_start" in hooks_of(callback()) and "Hook" not in caplog.text


def test_a_callback_with_only_later_hooks_must_take_their_arguments():
    with pytest.raises(PresetError, match=r"not called as the hook on_start\(run\), since it takes other"):
        load("on_end", "on_start")
