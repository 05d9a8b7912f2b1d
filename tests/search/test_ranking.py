from autofit.hardware.budget import Budget
from autofit.result import Candidate
from autofit.search.ranking import rank


def order(**candidates):
    made = [
        Candidate(recipe={}, label=name, **{"ram_bytes": 50} | fields) for name, fields in candidates.items()
    ]
    return [candidate.label for candidate in rank(made, Budget(ram_bytes=100))]


def test_the_fastest_wins_unless_one_within_3_percent_gives_up_less():
    lora = {"samples_per_s": 100, "lossy_cost": 100}
    assert order(full={"samples_per_s": 96}, lora=lora) == ["lora", "full"]
    assert order(full={"samples_per_s": 98}, lora=lora) == ["full", "lora"]


def test_a_small_cost_is_paid_for_room_only_where_there_is_none():
    chunked = {"samples_per_s": 98.6, "cost": 1, "ram_bytes": 40}
    assert order(standard={"samples_per_s": 100, "ram_bytes": 90}, chunked=chunked)[0] == "chunked"
    assert order(standard={"samples_per_s": 100, "ram_bytes": 70}, chunked=chunked)[0] == "standard"
    assert order(own={"samples_per_s": 100, "ram_bytes": 90, "unchanged": True}, chunked=chunked)[0] == "own"


def test_then_more_room_wins():
    assert order(tight={"samples_per_s": 100, "ram_bytes": 90}, roomy={"samples_per_s": 99})[0] == "roomy"


def test_measured_before_predicted_and_misses_last_nearest_first():
    assert order(
        crash={"outcome": "crashed"},
        far={"outcome": "host_oom", "ram_bytes": 300},
        near={"outcome": "host_oom", "ram_bytes": 110},
        guess={"samples_per_s": 9},
        real={"samples_per_s": 1, "evidence": "measured", "ran_on": "cpu"},
    ) == ["real", "guess", "near", "far", "crash"]
