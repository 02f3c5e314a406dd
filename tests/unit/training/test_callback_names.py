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
    assert f"Hook.{name} is never called. The events are on_episode_end and on_evaluation." in caplog.text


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
