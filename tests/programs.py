"""System programs that some tests drive."""

import os
import shutil

import pytest


def require(name):
    """Return the program's path. Without it the test skips, unless REQUIRE_PROGRAMS is set, as CI does."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/local/sbin")
    if path is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        give_up(f"{name} is not installed")
    return path
