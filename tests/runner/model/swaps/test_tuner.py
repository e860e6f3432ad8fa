from runner.model.swaps.tuner import Tuner


def test_a_swap_is_undone_if_it_is_wrong_slower_or_broken(caplog):
    applied = []
    changes = {"faster": -2, "slower": 1, "harmless": 0, "wrong": -5}
    tuner = Tuner(lambda: "it is off" if "wrong" in applied else None)
    tuner.time_with(lambda: 10 + sum(changes[name] for name in applied))

    for name in ("faster", "slower", "wrong", "broken", "harmless"):

        def swap(undo, name=name):
            applied.append(name)
            undo.callback(applied.remove, name)
            return True

        tuner.attempt(name, swap)
    assert not tuner.attempt("idle", lambda undo: False)
    assert tuner.kept == applied == ["faster", "harmless"]
    assert "without wrong: it is off" in caplog.text
    assert "without broken: it raised KeyError" in caplog.text
