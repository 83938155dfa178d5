import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("capability", "shared_memory"), [(86, 99 * 1024), (89, 99 * 1024), (90, 227 * 1024)]
)
def test_the_kernels_compile_and_fit(capability, shared_memory):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for_gpu.py")
    result = subprocess.run(
        [sys.executable, script, str(capability)], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {"attend", "merge", "rope_and_store", "scan", "commit"} <= {kernel["name"] for kernel in kernels}
    assert max(kernel["shared"] for kernel in kernels) <= shared_memory
