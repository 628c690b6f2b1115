from soak import failures, soak


def test_a_short_soak(model_folder):
    figures = soak(model_folder, seconds=6, clients=60, seed=0)
    assert not failures(figures)
    assert figures["preemptions"], "the pool must be too small"
