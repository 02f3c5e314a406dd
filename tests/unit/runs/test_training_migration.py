"""The trainer's state in a checkpoint of format 2."""

from pathlib import Path

from coachlite.migrations.format_2 import split_practice
from coachlite.runs.archive import StoredTable

EXPLORER = {"heatup": "h", "exploration": "e", "recurrent_states": [None, None]}


def learner(table_name):
    table = StoredTable(Path(), f"{table_name}/experience/memory/transitions", 0, 0, [])
    experience = {"recent": {}, "recorded_rows": 7, "memory": {"transitions": table}}
    return {"updates": 3, "signals": {"sums": {}, "lessons": 2}, "experience": experience}


def collector():
    return {"starts": "when episodes began", "spread": "where copies start"}


def test_a_single_agent_becomes_one_team():
    training = {
        "parts": "optimisers",
        "practice": learner("practice") | EXPLORER | {"collector": collector()},
    }
    split_practice(training)
    assert training["actor"] == {
        "collector": {"began_at": "when episodes began", "starts": "where copies start"},
        "explorers": {"agent": EXPLORER},
        "seating": {},
    }
    own = training["learners"]["agent"]
    assert own.keys() == {"parts", "updates", "signals", "pending", "memory", "evidence"}
    assert (own["parts"], own["signals"]["count"], own["memory"]["recorded_rows"]) == ("optimisers", 2, 7)
    # Under its old name, the next save would write all of replay again and never remove the old chunks.
    assert own["memory"]["transitions"].name == "learners/agent/memory/transitions"


def test_a_games_teams_keep_their_waiting_transitions():
    team = learner("practice/teams/cats") | {"waiting": {"ready": []}, "period_began": 40}
    seats = {"cats": EXPLORER | {"open": "transitions"}}
    practice = {"teams": {"cats": team}, "seats": seats, "pool": None, "collector": collector()}
    split_practice(training := {"parts": {"cats": "optimisers"}, "practice": practice})
    assert training["actor"]["explorers"] == {"cats": EXPLORER}
    assert training["actor"]["seating"] == {"open_transitions": {"cats": "transitions"}, "pool": None}
    own = training["learners"]["cats"]
    assert (own["parts"], own["pending"]) == ("optimisers", {"ready": [], "period_began": 40})
    assert own["memory"]["transitions"].name == "learners/cats/memory/transitions"


def test_an_offline_run_has_no_actor():
    practice = {"updates": 3, "signals": {"sums": {}, "lessons": 2}, "reward_unit": 0.5}
    split_practice(training := {"parts": {}, "practice": practice})
    assert training["actor"] is None and training["learners"]["agent"]["reward_unit"] == 0.5
