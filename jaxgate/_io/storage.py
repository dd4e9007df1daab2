"""Files that survive a kill, in local folders or under gs://."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from pathlib import Path

from etils import epath

from jaxgate._types import Json
from jaxgate.errors import InputError, RunError, require

FORMAT = 3  # of the records that jaxgate reads back
RESULTS_FORMAT = 1  # of results.json and of exports, which have only ever gained fields
Location = str | os.PathLike[str]


class Damaged(InputError):
    """A stored file is not as it was written."""


def is_remote(path: Location) -> bool:
    """Whether the path lies in an object store, as one under gs:// does."""
    return "://" in os.fspath(path)


@cache
def _set_up_gcs() -> None:
    require("gcsfs", "gcs", "A gs:// path")
    from fsspec.config import conf

    # By default gcsfs remembers each listing, and so misses what Orbax or another process writes later.
    conf.setdefault("gcs", {})["use_listings_cache"] = False


def as_path(path: Location) -> epath.Path:
    """An absolute path, which Orbax insists on."""
    if not is_remote(path):
        return epath.Path(Path(path).expanduser().absolute())
    if os.fspath(path).startswith("gs://"):
        _set_up_gcs()
    return epath.Path(path)


def find_files(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """The paths below `folder` that match a glob pattern."""
    if is_remote(folder):
        return list(folder.glob(pattern))
    # epath would take any brackets in the folder's own path for a pattern too.
    return [epath.Path(path) for path in Path(folder).glob(pattern)]


def cache_folder() -> Path:
    """Where decoded images, compiled programs and built kernels are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxgate"
    return Path(os.environ.get("JAXGATE_CACHE") or default)


def digest(value: Json) -> str:
    """The SHA-256 of a value that JSON can hold, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def timestamp() -> str:
    """The present moment as records hold it: ISO 8601 in UTC, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def file_name(text: str) -> str:
    """A safe file name for a user's text. Different texts get different names, even where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_]{0,59}", text):
        return text
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    stem = re.sub("[^a-z0-9]+", "_", plain).strip("_")[:50] or "x"
    return f"{stem}-{digest(text)[:8]}"


def _cannot_write(path: Location, error: OSError) -> RunError:
    return RunError(f"cannot write {path}: {error.strerror}. Earlier files are intact")


def write_file(path: Location, content: str | bytes) -> None:
    """Writes a file whole. A reader sees the old file or the new one, never a part."""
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
        with suppress(OSError):
            partial.unlink()
        raise _cannot_write(target, error) from error


def write_if_changed(path: Location, text: str) -> None:
    """As `write_file`, but a file that already holds `text` is left alone."""
    target = epath.Path(path)
    if not target.exists() or target.read_bytes() != text.encode():
        write_file(path, text)


def append_file(path: Location, text: str) -> None:
    """Adds to a local file. A kill can tear what is added, so the file needs a source to be mended from."""
    try:
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise _cannot_write(path, error) from error


def json_text(value: Json) -> str:
    """The value as jaxgate's JSON files hold it."""
    return json.dumps(value, indent=1, allow_nan=False) + "\n"


def write_json(path: Location, value: Json) -> None:
    """Writes a JSON file whole."""
    write_file(path, json_text(value))


def read_record(path: Location) -> dict[str, Json]:
    """A JSON file that jaxgate wrote, in a format that this release can read."""
    try:
        record = json.loads(epath.Path(path).read_bytes())
        version = int(record["format"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged, or was not written by jaxgate") from error
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade jaxgate"
        )
    return record


def write_checked(path: Location, fields: Mapping[str, Json]) -> None:
    """Writes a record with its format and a checksum."""
    record = {"format": FORMAT, **fields}
    write_json(path, record | {"checksum": digest(record)})


def read_checked(path: Location) -> dict[str, Json]:
    """Reads what `write_checked` wrote, and raises `Damaged` unless it is exactly that."""
    record = read_record(path)
    checksum = record.pop("checksum", None)
    if checksum != digest(record):
        raise Damaged(f"{path} is damaged: it fails its checksum")
    return record


def refuse_to_overwrite(folder: epath.Path, names: Iterable[str]) -> None:
    """Raises InputError if the folder holds anything with one of these names."""
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder} already holds {name} from something else; choose another --out")
