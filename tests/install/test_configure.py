"""Configures the project beside toolchains that cannot build it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def answers_only_its_version(version):
    return f"""[ "$1" = --version ] && echo "Cuda compilation tools, release {version}, V0" && exit
echo "unsupported GNU version" >&2; exit 1"""


@pytest.mark.parametrize("option", ["auto", "enabled"])
@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ("exec /removed/toolkit/nvcc", "cannot compile an empty file"),
        (answers_only_its_version("12.5"), "cannot compile an empty file"),
        (answers_only_its_version("11.8"), "is of CUDA 11.8, and 12.5 or later is needed"),
    ],
    ids=["removed", "refuses-the-compiler", "old"],
)
def test_an_unusable_nvcc_is_named_and_fatal_only_if_cuda_is_asked_for(
    script, fault, option, tmp_path
):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    build = tmp_path / "build"
    setup = subprocess.run(
        ["meson", "setup", build, ROOT, f"-Dcuda={option}", "-Dhip=disabled", "-Dtests=disabled"],
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        check=False,
        capture_output=True,
        text=True,
    )
    assert f"{nvcc} {fault}" in setup.stdout
    assert (setup.returncode == 0) == (option == "auto")
    if option == "auto":
        targets = json.loads((build / "meson-info" / "intro-targets.json").read_text())
        names = {target["name"] for target in targets}
        assert "nybble" in names
        assert "nybble-cuda" not in names


@pytest.mark.parametrize("option", ["auto", "enabled"])
def test_a_hipcc_that_cannot_compile_is_named_and_fatal_only_if_hip_is_asked_for(option, tmp_path):
    hipcc = tmp_path / "bin" / "hipcc"
    hipcc.parent.mkdir()
    hipcc.write_text("#!/bin/sh\necho 'cannot find ROCm device library' >&2; exit 1\n")
    hipcc.chmod(0o755)
    options = [f"-Dhip={option}", f"-Drocm_path={tmp_path}", "-Dcuda=disabled", "-Dtests=disabled"]
    setup = subprocess.run(
        ["meson", "setup", tmp_path / "build", ROOT, *options],
        check=False,
        capture_output=True,
        text=True,
    )
    assert f"{hipcc} cannot compile an empty file" in setup.stdout
    assert (setup.returncode == 0) == (option == "auto")


@pytest.mark.parametrize(
    ("answer", "targets"),
    [
        ("8.6\n9.0\n8.6", {"sm_86", "sm_90a"}),
        ("99.0", {"compute_80"}),
        ("No devices were found", set()),
    ],
)
def test_native_compiles_for_the_chips_that_are_present(answer, targets, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    options = ["-Dnvidia_targets=native", "-Dhip=disabled", "-Dtests=disabled"]
    subprocess.run(
        ["meson", "setup", tmp_path / "build", ROOT, *options],
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        check=True,
        capture_output=True,
    )
    rules = (tmp_path / "build" / "build.ninja").read_text()
    assert set(re.findall(r",code=(\w+)", rules)) == targets


def test_the_layer_check_refuses_an_include_from_above(tmp_path):
    sources = {
        "io/include/nybble/model_file.h": "",
        "formats/blocks.h": "",
        "backend/stream.cc": '#include "nybble/model_file.h"\n#include "formats/blocks.h"',
        "models/load.cc": '#include "nybble/model_file.h"\n#include "formats/blocks.h"',
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = ROOT / "tools" / "scripts" / "check_layers.py"
    check = subprocess.run(
        [sys.executable, script, *sources],
        cwd=tmp_path,
        check=False,
        capture_output=True,
        text=True,
    )
    assert check.stderr.splitlines() == [
        "backend/stream.cc: backend/ may not include io/include/nybble/model_file.h",
        "models/load.cc: models/ may not include formats/blocks.h",
    ]
