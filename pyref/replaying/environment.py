"""Describes what in this environment can move a result."""

import json
import os
import platform
import re
from pathlib import Path

import numpy
import torch


def write_description(file: Path) -> None:
    """Writes versions and settings by the names that reports show."""
    build = torch.__config__.show()
    facts = {
        "PyTorch": str(torch.__version__),
        "Python": platform.python_version(),
        "NumPy": numpy.__version__,
    }
    for name, pattern in {
        "BLAS": r"BLAS_INFO=(\w+)",
        "MKL": r"Math Kernel Library Version ([\d.]+)",
        "oneDNN": r"MKL-DNN v(\S+)",
        "CPU capability": r"CPU capability usage: (.+)",
    }.items():
        if found := re.search(pattern, build):
            facts[name] = found[1].strip()
    for name in ("ATEN_CPU_CAPABILITY", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "OMP_NUM_THREADS"):
        if name in os.environ:
            facts[name] = os.environ[name]
    if torch.cuda.is_available():
        facts["CUDA"] = str(torch.version.cuda)
        facts["GPU"] = torch.cuda.get_device_name()
    file.write_text(json.dumps(facts), encoding="utf-8")
