"""Runs the script that comes with a counterexample."""


def printed_by(script, **names):
    assert "truestep" not in script
    printed = []
    exec(script, {"print": printed.append, **names})
    return printed
