import os
import subprocess
import sys

import pytest
from support.jobs import REPO


@pytest.mark.skipif(os.geteuid() != 0, reason="making network namespaces and mounts needs root")
@pytest.mark.timeout(900)
def test_a_short_series_of_real_faults():
    done = subprocess.run([sys.executable, REPO / "scripts/chaos", "--faults=6"], capture_output=True, text=True)
    assert done.returncode == 0 and "the weights of an undisturbed run" in done.stdout, done.stdout + done.stderr
