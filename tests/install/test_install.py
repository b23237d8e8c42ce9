"""Follows the manual's pages as a user would, outside the checkout.

`tools/test --install` runs it, with build/ configured and the wheel installed.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nybble

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
EXAMPLES = ROOT / "docs" / "examples"
MODEL = ROOT / "tests" / "formats" / "fixtures" / "types.gguf"
QUICK_START = ["58", "64", "139", "154"]


def run(command, folder=None, **environment):
    return subprocess.run(
        command,
        shell=isinstance(command, str),
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout


def block(page, language, containing=""):
    """The code that a page of the manual shows."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    (found,) = (code for code in blocks if containing in code)
    return found


def assert_is_first_output(printed):
    """The examples sum the first row, which the package `gguf` also decoded into the file."""
    row = nybble.open_model(MODEL).source("Q4_K.expected").dequantize()[0].astype(float)
    assert float(printed) == pytest.approx(row.sum(), rel=1e-2)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place, and then moved."""
    folder = tmp_path_factory.mktemp("install")
    run(["ninja", "-C", BUILD, "build.ninja"])
    targets = json.loads(run(["meson", "introspect", "--targets", BUILD]))
    files = [Path(target["filename"][0]) for target in targets if target["installed"]]
    run(["ninja", "-C", BUILD, *(file.relative_to(BUILD) for file in files)])
    run(["meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder / "first"])
    (command,) = folder.glob("first/**/bin/nybble")
    return command.parents[1].rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    (library,) = prefix.glob("**/libnybble.so")
    return library.parent


def build_by_pkg_config(command, folder, libraries):
    run(command, folder, PKG_CONFIG_PATH=libraries / "pkgconfig")
    return lambda *arguments, **environment: run(
        ["./app", *arguments], folder, LD_LIBRARY_PATH=libraries, **environment
    )


def build_by_cmake(lists, folder, prefix):
    (folder / "CMakeLists.txt").write_text(lists)
    run("cmake -G Ninja -B out && cmake --build out", folder, CMAKE_PREFIX_PATH=prefix)
    return lambda *arguments: run(["out/app", *arguments], folder)


@pytest.mark.parametrize(
    ("page", "language", "example"),
    [
        ("../README.md", "cpp", "first_product.cc"),
        ("writing-a-backend.md", "cpp", "minimal_plugin.cc"),
        ("engine.md", "cpp", "generate.cc"),
        ("engine.md", "python", "generate.py"),
        ("c.md", "c", "product.c"),
        ("python.md", "python", "product.py"),
        ("python.md", "python", "fault_test.py"),
        ("pytorch.md", "python", "lora.py"),
    ],
)
def test_the_pages_quote_their_examples(page, language, example):
    source = (EXAMPLES / example).read_text()
    assert block(page, language, source) == source


def test_nothing_installed_points_back(prefix, libraries):
    assert re.search(
        r"SONAME.*\[libnybble\.so\.\d+]", run(["readelf", "-d", libraries / "libnybble.so"])
    )
    for path in filter(Path.is_file, prefix.glob("**/*")):
        contents = path.read_bytes()
        if contents.startswith(b"\x7fELF"):
            contents = run(["readelf", "-d", path]).encode()
        if path.suffix != ".a":
            assert os.fsencode(ROOT) + b"/" not in contents, path


def test_the_command_finds_its_library_and_plugins(prefix, libraries):
    command = prefix / "bin" / "nybble"
    loaded = re.search(r"libnybble\.so\.\d+ => (\S+)", run(["ldd", command]))[1]
    assert Path(loaded).resolve().parent == libraries
    for backend in json.loads(run([command, "devices", "--json"]))["backends"]:
        plugin = f"libnybble-{backend['name']}.so"
        assert (libraries / plugin).exists() == (BUILD / plugin).exists()
        if (BUILD / plugin).exists() and not backend["available"]:
            # The plug-in of `tools/compile-hip` is found, but AMD's runtime is not.
            assert plugin not in backend["reason"] or "libamdhip64" in backend["reason"]


def test_cpp_by_pkg_config(libraries, tmp_path):
    shutil.copy(EXAMPLES / "quick_start.cc", tmp_path / "main.cc")
    app = build_by_pkg_config(block("cpp.md", "sh", "main.cc"), tmp_path, libraries)
    assert app().split() == QUICK_START


def test_the_readmes_example_on_the_mock(libraries, tmp_path):
    shutil.copy(EXAMPLES / "first_product.cc", tmp_path / "main.cc")
    app = build_by_pkg_config(block("cpp.md", "sh", "main.cc"), tmp_path, libraries)
    assert_is_first_output(app(MODEL, "Q4_K", NYBBLE_BACKEND="mock"))


def test_another_projects_plugin_passes_the_conformance_suite(prefix, libraries, tmp_path):
    for name in ("minimal_backend.h", "minimal_backend.cc", "minimal_plugin.cc"):
        shutil.copy(EXAMPLES / name, tmp_path)
    # The example's test, but with no code of the backend in it.
    lines = (EXAMPLES / "minimal_backend_test.cc").read_text().splitlines()
    kept = [line for line in lines if not re.search("minimal_backend.h|RegisterBackend", line)]
    (tmp_path / "main.cc").write_text("\n".join(["#include <nybble/registry.h>", *kept]))
    commands = block("writing-a-backend.md", "sh").splitlines()[0]
    commands += " && c++ -std=c++20 main.cc $(pkg-config --cflags --libs nybble-conformance) -o app"
    report = build_by_pkg_config(commands, tmp_path, libraries)(NYBBLE_BACKEND_PATH=tmp_path)
    assert "[       OK ] minimal/Kernels.SmallTiles/Q4_K" in report
    listing = run([prefix / "bin" / "nybble", "devices"], NYBBLE_BACKEND_PATH=tmp_path)
    assert re.search("minimal:0 .* A minimal device", listing)


def test_cpp_by_cmake(prefix, tmp_path):
    shutil.copy(EXAMPLES / "quick_start.cc", tmp_path / "main.cc")
    assert build_by_cmake(block("cpp.md", "cmake"), tmp_path, prefix)().split() == QUICK_START


def test_the_test_kit_by_both(prefix, libraries, tmp_path):
    for name in ("projector.h", "projector.cc", "projector_test.cc"):
        shutil.copy(EXAMPLES / name, tmp_path)
    lists = """
        cmake_minimum_required(VERSION 3.20)
        project(app CXX)
        find_package(nybble REQUIRED COMPONENTS testing)
        add_executable(app projector.cc projector_test.cc)
        target_link_libraries(app nybble::testing GTest::gmock_main)
    """
    assert "[  PASSED  ]" in build_by_cmake(lists, tmp_path, prefix)()
    # Compiling takes long, so these are the same objects.
    link = "c++ out/CMakeFiles/app.dir/*.o $(pkg-config --libs nybble-testing gmock_main) -o app"
    assert "[  PASSED  ]" in build_by_pkg_config(link, tmp_path, libraries)()


def test_c_by_pkg_config(libraries, tmp_path):
    shutil.copy(EXAMPLES / "product.c", tmp_path / "main.c")
    app = build_by_pkg_config(block("c.md", "sh"), tmp_path, libraries)
    assert_is_first_output(app(MODEL, "Q4_K"))


def test_c_by_cmake(prefix, tmp_path):
    shutil.copy(EXAMPLES / "product.c", tmp_path / "main.c")
    lists = block("cpp.md", "cmake").replace("CXX", "C").replace("main.cc", "main.c")
    assert_is_first_output(build_by_cmake(lists, tmp_path, prefix)(MODEL, "Q4_K"))


def test_generating_in_each_language(prefix, libraries, tmp_path):
    model = "tests/models/reciting.gguf"
    run(["ninja", "-C", BUILD, model])
    arguments = (BUILD / model, "ab")
    assert run([sys.executable, EXAMPLES / "generate.py", *arguments], tmp_path) == "aba!"

    shutil.copy(EXAMPLES / "generate.cc", tmp_path / "main.cc")
    shutil.copy(EXAMPLES / "status_macros.h", tmp_path)
    app = build_by_pkg_config(block("engine.md", "sh", "pkg-config"), tmp_path, libraries)
    assert app(*arguments) == "aba!\n"

    shutil.copy(EXAMPLES / "generate.c", tmp_path)
    lists = """
        cmake_minimum_required(VERSION 3.20)
        project(app C)
        find_package(nybble REQUIRED COMPONENTS models)
        add_executable(app generate.c)
        target_link_libraries(app nybble::models)
    """
    assert build_by_cmake(lists, tmp_path, prefix)(*arguments) == "aba!\n"


def test_a_meson_subproject(tmp_path):
    source = (EXAMPLES / "quick_start.cc").read_text()
    (tmp_path / "main.cc").write_text("#include <nybble/c_api.h>\n" + source)
    (tmp_path / "meson.build").write_text(block("cpp.md", "meson"))
    (tmp_path / "subprojects").mkdir()
    (tmp_path / "subprojects" / "nybble").symlink_to(ROOT)
    options = ["--force-fallback-for=nybble", "-Dnybble:cuda=disabled", "-Dnybble:hip=disabled"]
    options += ["-Dwarning_level=2", "-Db_ndebug=if-release"]  # As in the main build.
    options += ["-Dunity=on", "-Dunity_size=12"]
    compiler = [sys.executable, Path(__file__).with_name("as_main_build.py"), BUILD]
    compiler.append(os.environ.get("CXX", "c++").removeprefix("ccache "))
    run(["meson", "setup", "out", *options], tmp_path, CXX=shlex.join(map(str, compiler)))
    run("ninja -C out app", tmp_path)
    assert run("out/app", tmp_path).split() == QUICK_START


def test_the_python_examples(tmp_path):
    assert_is_first_output(run([sys.executable, EXAMPLES / "product.py", MODEL, "Q4_K"], tmp_path))
    checkpoint = MODEL.with_name("awq")
    assert float(run([sys.executable, EXAMPLES / "lora.py", checkpoint, "layer"], tmp_path)) < 0.01


def test_the_benchmark_for_torch_runs(tmp_path):
    script = ROOT / "tools" / "bench" / "torch_bench.py"
    sizes = ["--shrink=16", "--layers=1", "--tokens=4", "--new-tokens=2", "--rows", "1", "3"]
    parts = ["--format=Q8_0", "--parts", "products", "host", "backward", "generate", "lora"]
    lines = run([sys.executable, script, *sizes, *parts], tmp_path).splitlines()
    assert [line.split()[0] for line in lines if line] == [
        *["rows", "1", "3"] * 2,
        *["rows", "1", "4", "16", "generate:", "lora:"],
    ]
