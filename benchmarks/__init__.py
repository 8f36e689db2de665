"""Benchmarks against other libraries, and validation against published results."""

import os
import sys
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes use one GPU
sys.path.append(str(Path(__file__).parents[1] / "src"))  # in case posterax is not installed
