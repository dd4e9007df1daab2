"""Files that survive a kill, in local folders or under gs://."""

import json
import os
import re
import unicodedata
from hashlib import sha256
from pathlib import Path
from typing import Any

from etils import epath

from jaxgate.errors import InputError, RunError

FORMAT = 1
Location = str | os.PathLike[str]


def is_remote(path: Location) -> bool:
    return "://" in os.fspath(path)


def as_path(path: Location) -> epath.Path:
    """An absolute path, which Orbax insists on."""
    return epath.Path(path if is_remote(path) else Path(path).expanduser().absolute())


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxgate"
    return Path(os.environ.get("JAXGATE_CACHE") or default)


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_name(text: str) -> str:
    """A safe file name for a user's text. Different texts get different names, even where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_]{0,59}", text):
        return text
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    return f"{re.sub('[^a-z0-9]+', '_', plain).strip('_')[:50] or 'x'}-{digest(text)[:8]}"


def write_file(path: Location, content: str | bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        epath.Path(path).write_bytes(data)  # an object store publishes whole objects
        return
    target = Path(path)
    partial = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise RunError(f"cannot write {target}: {error.strerror}. Earlier files are intact") from error


def write_json(path: Location, value: Any) -> None:
    write_file(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_record(path: Location) -> dict[str, Any]:
    """A JSON file that jaxgate wrote, in a format that this release can read."""
    try:
        record = json.loads(epath.Path(path).read_bytes())
        version = int(record["format"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or was not written by jaxgate") from error
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade jaxgate"
        )
    return record
