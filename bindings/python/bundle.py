"""Copies the wheel's binaries, with the libraries that a machine may lack, such as Abseil's.

Usage: bundle.py PATCHELF OUTPUT_EXTENSION OUTPUT_FOLDER EXTENSION COMMAND LIBRARY [PLUGIN...]

auditwheel does the like to a finished wheel, but `pip install` of the sources never runs it.
"""

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

# What every Linux system has.
SYSTEM_LIBRARY = re.compile(r"ld-|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def libraries_of(binary: Path) -> dict[str, Path]:
    """All that it loads, however indirectly, by the name that it asks for."""
    found = re.findall(r"^\s*(\S+) => (/.*) \(0x", output_of("ldd", binary), re.MULTILINE)
    return {name: Path(path) for name, path in found if not SYSTEM_LIBRARY.match(name)}


def unique_name(name: str, library: Path) -> str:
    """A process loads one library of each name, and another package may bring a different build."""
    digest = hashlib.sha256(library.read_bytes()).hexdigest()[:8]
    return name.replace(".so", f"-{digest}.so", 1)


def licence_of(library: Path) -> Path | None:
    """Where Debian or Ubuntu keeps it, if the library is theirs."""
    if not shutil.which("dpkg-query"):
        return None
    search = ["dpkg-query", "--search", f"*/{library.resolve().name}"]
    owners = subprocess.run(search, check=False, capture_output=True, text=True).stdout
    licence = Path("/usr/share/doc", owners.partition(":")[0], "copyright")
    return licence if owners and licence.is_file() else None


class Bundler:
    def __init__(self, patchelf: str, libraries: dict[str, Path]) -> None:
        self.patchelf = patchelf
        self.names = {name: unique_name(name, path) for name, path in libraries.items()}

    def copy(self, source: Path, target: Path, search_path: list[str]) -> None:
        """A search path of only the wheel's folders is an RPATH, and any other a RUNPATH.

        A RUNPATH hides the interpreter's RPATH, through which conda's Python finds the newer
        libstdc++ that its other packages need. But it lets LD_LIBRARY_PATH choose a vendor's build.
        """
        shutil.copyfile(source, target)
        target.chmod(0o755)
        renames: list[str] = []
        for needed in output_of(self.patchelf, "--print-needed", target).split():
            if needed in self.names:
                renames += ["--replace-needed", needed, self.names[needed]]
        if renames:
            output_of(self.patchelf, *renames, target)
        if target.name in self.names.values():
            output_of(self.patchelf, "--set-soname", target.name, target)
        is_own = all(folder.startswith("$ORIGIN") for folder in search_path)
        kind = ["--force-rpath"] if is_own else []
        output_of(self.patchelf, "--remove-rpath", target)
        output_of(self.patchelf, *kind, "--set-rpath", ":".join(search_path), target)

    def vendor_folders(self, plugin: Path) -> list[str]:
        """Where the build found the vendor's libraries, which are too large to carry."""
        folders = output_of(self.patchelf, "--print-rpath", plugin).strip().split(":")
        return [folder for folder in folders if folder.startswith("/")]


def main(patchelf: str, *paths: str) -> None:
    output_extension, folder, extension, command, library, *plugins = map(Path, paths)
    libraries = libraries_of(extension) | libraries_of(command) | libraries_of(library)
    for plugin in plugins:
        libraries |= {name: path for name, path in libraries_of(plugin).items() if "absl" in name}
    bundler = Bundler(patchelf, libraries)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, path in libraries.items():
        bundler.copy(path, folder / bundler.names[name], ["$ORIGIN"])
        if licence := licence_of(path):
            shutil.copyfile(licence, folder / f"{licence.parent.name}.copyright")
    for plugin in plugins:
        bundler.copy(plugin, folder / plugin.name, ["$ORIGIN", *bundler.vendor_folders(plugin)])
    bundler.copy(command, folder / command.name, ["$ORIGIN"])
    bundler.copy(extension, output_extension, [f"$ORIGIN/{folder.name}"])


if __name__ == "__main__":
    main(*sys.argv[1:])
