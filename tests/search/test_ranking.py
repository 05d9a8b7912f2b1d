from autofit.hardware.budget import Budget
from autofit.result import Candidate
from autofit.search.ranking import may_win, rank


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


def test_a_recipe_that_needs_code_has_to_be_over_10_percent_faster():
    stock = {"samples_per_s": 100, "ram_bytes": 99}
    assert order(stock=stock, code={"samples_per_s": 109, "needs_code": True}) == ["stock", "code"]
    assert order(stock=stock, code={"samples_per_s": 111, "needs_code": True}) == ["code", "stock"]
    assert order(stock={"outcome": "host_oom"}, code={"samples_per_s": 1, "needs_code": True})[0] == "code"


def test_needing_code_hands_no_win_to_a_recipe_that_gives_up_more():
    code, lora = {"samples_per_s": 100, "needs_code": True}, {"samples_per_s": 102, "lossy_cost": 100}
    assert order(code=code, lora=lora)[0] == "code"
    assert order(code=code, lora=lora, stock={"samples_per_s": 93})[0] == "stock"


def test_only_what_would_win_by_that_rule_is_worth_a_run():
    def wins(hope, *fits):
        hope, *fits = (
            Candidate(recipe={}, samples_per_s=speed, needs_code=needs_code, lossy_cost=lossy_cost)
            for speed, needs_code, lossy_cost in (hope, *fits)
        )
        return may_win(hope, fits, Budget())

    assert wins((93, False, 0), (100, True, 0)) and not wins((90, False, 0), (100, True, 0))
    assert wins((111, True, 0), (100, False, 0)) and not wins((109, True, 0), (100, False, 0))
    assert not wins((101, False, 100), (100, True, 0), (93, False, 0))
    assert wins((97, False, 0), (100, True, 0), (93, False, 0))


def test_the_speed_on_the_data_decides_where_it_is_known():
    padded, single = (
        {"samples_per_s": full, "data_samples_per_s": real} for full, real in ((9, 20), (8, 30))
    )
    assert order(padded=padded, single=single) == ["single", "padded"]
