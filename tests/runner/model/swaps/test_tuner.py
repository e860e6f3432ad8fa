from runner.model.swaps.tuner import Tuner


def test_a_swap_is_undone_if_it_is_wrong_or_broken(caplog):
    applied = []
    faults = {"right": None, "harmless": None, "wrong": "it is off"}
    tuner = Tuner(lambda: faults[applied[-1]])

    for name in ("right", "wrong", "broken", "harmless"):

        def swap(undo, name=name):
            applied.append(name)
            undo.callback(applied.remove, name)
            return True

        tuner.attempt(name, swap)
    assert not tuner.attempt("idle", lambda undo: False)
    assert tuner.kept == applied == ["right", "harmless"]
    assert "without wrong: it is off" in caplog.text
    assert "without broken: it raised KeyError" in caplog.text
