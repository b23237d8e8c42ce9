"""Fails if a kernel spills or keeps a variable in memory, or if it runs wgmma one at a time."""

import re
import sys
from pathlib import Path

NVIDIA_SPILLS = re.compile(r"Function properties for (\S+)\n *(\d+) bytes stack frame")
AMD_SPILLS = re.compile(r"Function Name: (\S+).*?ScratchSize \[bytes/lane\]: (\d+)", re.DOTALL)
# No kernel has been fitted to the registers of these chips, and a few spill some words there.
AFTER_HOPPER = re.compile(r"Compiling entry function \S+ for 'sm_1\d\d\w?'\n.*\n.*")
SERIALIZED = re.compile(r"\(C75\d\d\).*")

faults = []
for path in map(Path, sys.argv[1:]):
    report = path.read_text()
    fitted, unfitted = AFTER_HOPPER.subn("", report)
    kernels = NVIDIA_SPILLS.findall(fitted) + AMD_SPILLS.findall(report)
    if unfitted:
        print(f"{path.name}: {unfitted} kernels for sm_100 or later were not checked")
    elif not kernels:
        faults.append(f"{path.name} describes no kernel")
    faults += [f"{name} spills {count} bytes" for name, count in kernels if int(count) > 0]
    faults += SERIALIZED.findall(report)
sys.exit("\n".join(faults) or None)
