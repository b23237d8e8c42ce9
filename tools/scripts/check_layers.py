"""Holds every #include to the layers that docs/architecture.md draws. Usage: FILE...

Run it from the root, and give it all the sources, so that it can find each public header.
"""

import re
import sys
from pathlib import Path

PUBLIC = "public headers"
# Each folder may use those beside it, and all that they may use.
LAYERS = {
    "base": [],
    "formats": ["base"],
    "io": ["formats"],
    "backend": ["formats"],
    "backends/cpu": ["backend"],
    "backends/mock": ["backends/cpu"],
    "backends/mock/gmock": ["backends/registry"],
    "backends/registry": ["backends/mock"],
    "backends/gpu": ["backend"],
    "backends/cuda": ["backends/gpu"],
    "backends/hip": ["backends/cuda"],  # Only when it is built for NVIDIA.
    "backends/mpi": ["backend"],
    "ops": ["io", "backend", PUBLIC],
    "models": ["base", PUBLIC],
    "bindings/c": ["base", PUBLIC],
    "bindings/python": [PUBLIC],
    "integrations": ["base", PUBLIC],
    "tools": ["models", "ops/reference"],
    "ops/reference": ["base", PUBLIC],
    "docs": [PUBLIC],
}
INCLUDE = re.compile(r'^\s*#\s*include ["<]([^">]+)[">]', re.MULTILINE)


def layer_of(path: str) -> str | None:
    return max((name for name in LAYERS if path.startswith(f"{name}/")), key=len, default=None)


def reach(layer: str) -> set[str]:
    return {layer}.union(*map(reach, LAYERS.get(layer, [])))


def main(*paths: str) -> str | None:
    public = {path.split("/include/")[1]: path for path in paths if "/include/nybble/" in path}
    faults: list[str] = []
    for path in paths:
        layer = layer_of(path)
        if layer is None:
            faults += [] if path.startswith("tests/") else [f"{path} is in no layer"]
            continue
        allowed = reach(layer)
        for name in INCLUDE.findall(Path(path).read_text()):
            target = public.get(name, name)
            is_open = name in public and PUBLIC in allowed
            if target in paths and not is_open and layer_of(target) not in allowed:
                faults.append(f"{path}: {layer}/ may not include {target}")
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
