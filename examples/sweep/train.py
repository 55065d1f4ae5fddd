"""Descends x squared at the given rate, and writes down how far it got."""

import sys
from pathlib import Path

rate, x = float(sys.argv[1]), 1.0
for _ in range(20):
    x -= rate * 2 * x
Path("loss.txt").write_text(f"{x * x}\n")
print(f"rate {rate}: loss {x * x:.6f}")
