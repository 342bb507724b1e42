"""The model file: versioned JSON with a checksum. docs/saving.md describes it."""

import hashlib
import json
import os
from typing import Any

from betahat.core import limits
from betahat.core.errors import BetahatError
from betahat.core.files import expand_path, replacing
from betahat.results import plain

FORMAT = "betahat model"
VERSION = 2


def checksum(model: Any) -> str:
    """Of the content, so that it survives a tool that reindents, reorders or writes 1.0 as 1."""
    canonical = json.loads(json.dumps(model), parse_int=float)
    return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()


def write_model(model: dict[str, Any], path: str | os.PathLike[str]) -> None:
    content = plain.encode(model)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "checksum": checksum(content),
        "model": content,
    }
    text = json.dumps(document, allow_nan=False)
    with replacing(path) as file:
        file.write(text.encode() + b"\n")


def damaged(path: str | os.PathLike[str], cause: str) -> BetahatError:
    return BetahatError(
        f"{os.fspath(path)!r} is damaged or is not a betahat model: {cause}. Save the fit again."
    )


def read_model(path: str | os.PathLike[str]) -> Any:
    file = expand_path(path)
    try:
        limits.require_memory(
            10.0 * file.stat().st_size, f"Reading {os.fspath(path)!r}", "Is it really a model file?"
        )
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise BetahatError(f"Cannot read {os.fspath(path)!r}: {error.strerror}.") from None
    except BetahatError:
        raise
    except ValueError, RecursionError:
        raise damaged(path, "it is not complete JSON") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise damaged(path, "it lacks the format's name")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise BetahatError(
            f"{os.fspath(path)!r} has format version {version}, from a newer betahat; this one "
            f"reads up to version {VERSION}. Upgrade betahat."
        )
    # Version 2 only adds keys, each of which has a default.
    if version not in (1, VERSION) or document.get("checksum") != checksum(document.get("model")):
        raise damaged(path, "its content has changed since it was saved")
    return document["model"]
