"""The wheel as it is installed."""

import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nybble

PACKAGE = Path(nybble.__file__).parent
COMMAND = Path(sys.executable).with_name("nybble")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_backends_are_listed_and_the_cpu_is_always_there():
    backends = {backend.name: backend for backend in nybble.list_backends()}
    assert backends["cpu"].devices == (nybble.create_backend("cpu").device,)
    assert all(backend.available != bool(backend.reason) for backend in backends.values())
    assert nybble.create_backend("mock:42").device.name == "MockDevice:42"
    with pytest.raises(nybble.NotFoundError, match="abacus"):
        nybble.create_backend("abacus")
    with pytest.raises(nybble.UnavailableError, match="cpu:1"):
        nybble.create_backend("cpu:1")


def test_it_starts_and_ends_quietly_without_torch():
    program = "import nybble, sys; b = nybble.create_backend(); print('torch' in sys.modules)"
    result = run(sys.executable, "-c", program)
    assert (result.returncode, result.stdout, result.stderr) == (0, "False\n", "")


def test_the_command_is_installed(fixtures):
    assert run(COMMAND, "--version").stdout.strip() == nybble.__version__
    assert nybble.__version__ == importlib.metadata.version("nybble")
    listing = run(sys.executable, "-m", "nybble", "inspect", "--json", fixtures / "types.gguf")
    assert "Q4_K" in [tensor["name"] for tensor in json.loads(listing.stdout)["tensors"]]
    assert run(COMMAND, "--no-such-flag").returncode == 2


def test_it_needs_only_the_systems_own_libraries():
    system = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")
    for binary in (nybble._core.__file__, PACKAGE / "_bundled" / "nybble"):
        libraries = dict(re.findall(r"(\S+) => (\S+)", run("ldd", binary).stdout))
        assert any("absl" in name for name in libraries)
        for name, path in libraries.items():
            assert system.match(name) or Path(path).resolve().is_relative_to(PACKAGE.resolve())


def test_the_interpreters_search_path_reaches_its_libraries():
    """A RUNPATH would hide it, and conda's Python finds its own libstdc++ through it."""
    for binary in (nybble._core.__file__, *(PACKAGE / "_bundled").glob("libnybble-*.so.*")):
        entries = run("readelf", "--dynamic", binary).stdout
        assert "(RPATH)" in entries and "(RUNPATH)" not in entries


def test_it_carries_abseils_licence():
    installed = sorted(Path("/usr/share/doc").glob("libabsl[0-9]*/copyright"))
    if not installed:
        pytest.skip("this system has no copyright file for Abseil")
    carried = [path.read_bytes() for path in (PACKAGE / "_bundled").glob("libabsl*.copyright")]
    assert any(path.read_bytes() in carried for path in installed)


def test_the_stub_names_what_the_native_module_has():
    stub = (PACKAGE / "_core.pyi").read_text()
    declared = set(re.findall(r"^(?:    )?(?:def|class) ([A-Za-z]\w*)", stub, re.MULTILINE))
    members = {name: each for name, each in vars(nybble._core).items() if callable(each)}
    methods = {name for each in members.values() if isinstance(each, type) for name in vars(each)}
    assert declared == {name for name in {*members, *methods} if not name.startswith("_")}
    assert (PACKAGE / "py.typed").exists()
