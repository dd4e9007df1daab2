"""The code of docs/own-loop.md, each time in a process with its own number of devices."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PAGE = Path(__file__).parents[2] / "docs" / "own-loop.md"
REPORT = """
import json
found = [mesh.size, accuracy, losses, spread_losses, error, averaged_error]
print(json.dumps([np.asarray(value).tolist() for value in found]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_the_page_trains_and_its_sweeps_agree(devices):
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE))
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", code + REPORT], env=environment)
    used, accuracy, losses, spread_losses, *errors = json.loads(output)
    assert used == devices and accuracy > 0.6 and max(errors) < 0.1
    np.testing.assert_allclose(spread_losses, losses, rtol=1e-3)
    assert len(np.unique(losses)) == 8 and min(losses[0]) > max(losses[1])
