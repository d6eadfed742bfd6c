from tests.support.fuzz import try_seed


def test_mutated_traces_give_a_sound_report_or_a_clear_error():
    opened = [try_seed(seed) for seed in range(300)]
    assert 0 < opened.count(False) < opened.count(True)
