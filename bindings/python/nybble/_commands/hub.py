"""Finds a model: on the disk, or else on the Hugging Face hub."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from nybble._commands.terminal import remark
from nybble._errors import Error, InvalidArgumentError, MissingFileError, NotFoundError

_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<tag>[\w./-]+))?")
_SHARD = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_USUAL_TAG = "Q4_K_M"


def _gguf_files(repo: str, files: Sequence[str], tag: str | None) -> list[str]:
    models: dict[str, list[str]] = {}  # Each one's shards.
    for file in sorted(files):
        if file.endswith(".gguf") and not re.search("mmproj|imatrix", file, re.IGNORECASE):
            models.setdefault(_SHARD.sub("", file), []).append(file)
    wanted = re.escape(_SHARD.sub("", tag or _USUAL_TAG))
    found = [name for name in models if re.search(f"(?i)(^|[-./_]){wanted}$", name)]
    if not tag and len(models) == 1:
        found = list(models)
    # "x-Q4_K_M" and "x-UD-Q4_K_M" are one model, of which the tag names the first.
    stems = sorted((re.sub(f"(?i){wanted}$", "", Path(name).name), name) for name in found)
    if stems and all(stem.startswith(stems[0][0]) for stem, _ in stems):
        return models[stems[0][1]]
    if not models:
        raise NotFoundError(f"{repo} has no GGUF file" + ("" if tag else ", and no safetensors"))
    problem = f"{repo} has {'several' if found else 'no'} {tag or _USUAL_TAG}"
    raise InvalidArgumentError(f"{problem}; after a colon, name one of {' '.join(found or models)}")


def choose(repo: str, files: Sequence[str], tag: str | None) -> list[str]:
    """The files to fetch. The first is a GGUF file, or else they make a folder."""
    top = [file for file in files if "/" not in file]
    weights = [file for file in top if file.endswith(".safetensors")]
    if tag or not weights:
        return _gguf_files(repo, files, tag)
    # Mistral's repositories hold the weights twice.
    weights = [file for file in weights if not file.startswith("consolidated")] or weights
    settings = [file for file in top if file.endswith(".json") and "consolidated" not in file]
    return settings + [file for file in files if file.endswith(".jinja")] + weights


def _fetch(repo: str, tag: str | None) -> Path:
    import huggingface_hub as hub

    try:
        chosen = choose(repo, hub.list_repo_files(repo), tag)
        folder = Path(hub.snapshot_download(repo, allow_patterns=list(map(glob.escape, chosen))))
    except Error:
        raise
    except Exception as error:  # Those of its HTTP library have no base in common with its own.
        cache = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
        try:
            folder = cache / "snapshots" / (cache / "refs" / "main").read_text()
            chosen = choose(repo, [str(f.relative_to(folder)) for f in folder.rglob("*")], tag)
        except (OSError, Error):
            raise NotFoundError(f"{repo} is no path, and cannot be fetched: {error}") from None
        remark(f"the hub did not give {repo}, so this is the copy in the cache")
    return folder / chosen[0] if chosen[0].endswith(".gguf") else folder


def find(model: str) -> Path:
    """A path comes first, and the name of a model's file is never taken for a repository's."""
    if os.path.lexists(model):
        return Path(model)
    name = _NAME.fullmatch(model)
    if not name or name["repo"].endswith((".gguf", ".safetensors")):
        raise MissingFileError(f"{model} is no file or folder, and no name such as owner/repo")
    return _fetch(name["repo"], name["tag"])
