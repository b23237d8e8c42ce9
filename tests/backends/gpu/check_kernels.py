"""Fails if a kernel spills or keeps a variable in memory, or if it runs wgmma one at a time."""

import re
import sys
from pathlib import Path

NVIDIA_SPILLS = re.compile(r"Function properties for (\S+)\n *(\d+) bytes stack frame")
AMD_SPILLS = re.compile(r"Function Name: (\S+).*?ScratchSize \[bytes/lane\]: (\d+)", re.DOTALL)
SERIALIZED = re.compile(r"\(C75\d\d\).*")

faults = []
for path in map(Path, sys.argv[1:]):
    report = path.read_text()
    kernels = NVIDIA_SPILLS.findall(report) + AMD_SPILLS.findall(report)
    if not kernels:
        faults.append(f"{path.name} describes no kernel")
    faults += [f"{name} spills {count} bytes" for name, count in kernels if int(count) > 0]
    faults += SERIALIZED.findall(report)
sys.exit("\n".join(faults) or None)
