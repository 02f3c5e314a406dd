"""A callback's method that would never be called."""

import pytest
from stopping import brief

from coachlite import PresetError, load_preset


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
        f"Hook.{name} is never called as a hook. The hooks are on_episode_end, on_evaluation, on_start"
        in caplog.text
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

        def _on_episode_end(self, run, episode):
            pass

    assert len(load_preset(brief(callbacks=[Helped])).callbacks) == 1
    assert "on_episodes" not in caplog.text and "Helped.episode_end" not in caplog.text


def callback_with(**methods):
    return type("Hook", (), {"on_evaluation": method, **methods})


@pytest.mark.parametrize(
    ("methods", "meant"),
    [
        ({"on_strat": lambda self, run: None}, "on_start"),
        ({"on_signal": lambda self, run, step, signals: None}, "on_signals"),
        ({"onEnd": method}, "on_end"),
    ],
)
def test_a_slip_in_a_hook_is_refused_if_it_has_that_hooks_arguments(methods, meant):
    with pytest.raises(PresetError, match=f"would never be called; did you mean '{meant}'"):
        load_preset(brief(callbacks=[callback_with(**methods)]))


@pytest.mark.parametrize(
    "methods",
    [
        {"on_signal": lambda self, number, frame: None},
        {"on_started": lambda self: None},
        {"on_train_start": lambda self, run: None},
    ],
)
def test_a_method_that_only_resembles_a_hook_gets_a_warning(methods, caplog):
    load_preset(brief(callbacks=[callback_with(**methods)]))
    assert f"Hook.{next(iter(methods))} is never called as a hook" in caplog.text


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
def test_a_hook_may_be_written_in_many_ways(methods, caplog):
    callback = callback_with(**methods)
    load_preset(brief(callbacks=[callback]))
    assert "Hook" not in caplog.text


@pytest.mark.parametrize(
    "methods",
    [
        {"on_start": lambda self: None},
        {"on_start": method},
        {"on_end": lambda self, run: None},
        {"on_signals": staticmethod(lambda number, frame: None)},
    ],
)
def test_a_hook_must_take_its_arguments(methods):
    with pytest.raises(PresetError, match=rf"Hook.{next(iter(methods))} must take the arguments \(run"):
        load_preset(brief(callbacks=[callback_with(**methods)]))
