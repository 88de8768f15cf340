import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.soak import FAULTS, HARMLESS


@pytest.mark.slow
def test_a_job_comes_through_every_kind_of_fault_with_the_right_state():
    command = [sys.executable, "-m", "tests.chaos.soak", "--faults", str(len(FAULTS)), "--seed", "1"]
    met = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert all(met[event.__name__] for event in FAULTS + HARMLESS)
