"""One environment and a batch keep their KPIs alike, also when they come from a checkpoint of format 2."""

import numpy as np

from coachlite.environments.kpis import Kpis, SeatKpis
from coachlite.migrations import format_2

RULES = {name: name for name in ("sum", "mean", "min", "max", "last")}


def test_steps_added_one_by_one_equal_those_of_a_batch():
    single, batch, never = Kpis(RULES, 2, trains=True), Kpis(RULES, 2, trains=True), np.zeros(2, bool)
    for values in [3, np.nan], [9, 2], [np.nan, 6], [6, np.nan]:
        info = dict.fromkeys(RULES, np.array(values))
        batch.add_batch(info, info, never, None)
        for episode, value in enumerate(values):
            single.add(dict.fromkeys(RULES, value), episode)
        np.testing.assert_array_equal(single.latest, batch.latest)
    for kpis in single, batch:
        assert [list(kpis.logged(episode).values()) for episode in range(2)] == [
            [18, 6, 3, 9, 6],
            [8, 4, 2, 6, 6],
        ]


def test_an_episode_of_format_2_goes_on_with_its_kpis():
    old = {"rules": {"mean": "mean", "max": "max"}, "totals": {"mean": [8.0, 2]}}
    seats = {"seats": [old, old | {"totals": {}}], "final": [{}, {}], "after_move": [{}, {}], "waiting": []}
    single, game = {"kpis": old}, {"record": None, "kpis": seats}
    format_2.upgrade_copies([single, None, game])

    kpis = Kpis(RULES, trains=True)
    kpis.set_state(single["kpis"])
    kpis.add(dict.fromkeys(RULES, -2))
    assert kpis.logged() == {"kpi/mean": 2, "kpi/max": -2}
    of_seats = SeatKpis("ab", RULES, (), trains=True)
    of_seats.set_state(game["kpis"])
    assert of_seats.logged() == {"0/kpi/mean": 4}
