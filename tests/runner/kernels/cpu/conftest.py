import pytest

from runner.kernels.cpu.build import THIS_CPU, load_library
from tests.programs import require

# A forced width runs that width's layouts and tiles on whatever CPU is at hand.
TARGETS = {"native": THIS_CPU, "16 lanes": ("-DLANES=16", "-O0"), "4 lanes": ("-DLANES=4", "-O1")}


@pytest.fixture(scope="session", params=TARGETS)
def library(request):
    require("g++")
    return load_library(TARGETS[request.param])
