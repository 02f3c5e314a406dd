"""An observation's entry that is no number is named, as is the package that an id needs."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from coachlite.environments.levels import find_game, find_level
from coachlite.environments.spaces.checks import require_no_dates
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError, UserCodeError

PAIR = spaces.Box(-1, 1, (2,))
DAY = datetime.date(2024, 1, 31)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (PAIR, np.array([0.5, pd.NA]), "observation[1] is <NA>, which is not a number. Give a number"),
        (
            PAIR,
            [DAY, 0.5],
            "observation[0] is datetime.date(2024, 1, 31), which is not a number. Give a date",
        ),
        (PAIR, pd.Series({"price": 1, "at": pd.Timestamp(DAY)}), "observation[1] ('at') is Timestamp("),
        (PAIR, [0.5, pd.NaT], "observation[1] is NaT"),
        (PAIR, ["0.5", "n/a"], "observation[1] is 'n/a'"),
        (spaces.Box(0, 1, (1, 2)), pd.DataFrame({"a": [1], "b": ["x"]}), "observation[0, 1] ('b') is 'x'"),
        (spaces.Dict(a=PAIR, b=PAIR), {"a": [0, 0], "b": (0, pd.NA)}, "observation['b'][1] is <NA>"),
        (spaces.Dict(day=spaces.Discrete(7)), {"day": DAY}, "observation['day'] is datetime.date("),
        (spaces.Sequence(PAIR), ([0, 0], [pd.NA, 0]), "observation[:][1, 0] is <NA>"),
        (PAIR, [0.5, [1, 2]], "observation does not fit the observation space"),
    ],
)
def test_an_entry_that_is_no_number_is_named(space, observation, message):
    with pytest.raises(UserCodeError) as error:
        Observations.of(space).encode(observation)
    assert message in str(error.value)


@pytest.mark.parametrize("observation", [[np.datetime64(DAY), 0.5], np.array([DAY, DAY], "datetime64[ns]")])
def test_numpys_dates_are_not_taken_for_numbers(observation):
    with pytest.raises(UserCodeError, match=r"observation\[0\] is np.datetime64\('2024-01-31"):
        require_no_dates(Observations.of(PAIR), observation)
    require_no_dates(Observations.of(PAIR), np.array([1, 0.5], object))


def test_a_position_in_the_flat_array_has_its_name():
    items = spaces.Sequence(spaces.Dict(size=PAIR))
    observations = Observations.of(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2, 2)), jobs=items))
    assert [observations.entry_name(position) for position in (2, 5, 12)] == [
        "observation['a']",
        "observation['b'][1, 0]",
        "observation['jobs'][1]['size'][1]",
    ]


@pytest.mark.parametrize("find", [find_level, find_game])
def test_an_id_that_only_its_package_registers_gets_the_hint(find, monkeypatch):
    with pytest.raises(PresetError, match="name that too, as in my_package:Boiler-v0"):
        find("Boiler-v0")
    Path("boilers.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(PresetError, match="as in boilers:boilers/Boiler-v0"):
        find("boilers/Boiler-v0")
