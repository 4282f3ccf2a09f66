"""The file format of saved results: strict JSON, versioned, written atomically."""

import dataclasses
import json
import math
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bfbridge.errors import ModelError

FORMAT, VERSION = "bfbridge-result", 1


def encode(value: Any) -> Any:
    """JSON has no infinities or NaN, so those become {"$float": "-inf"}. Each result names its kind in "$type"."""
    if dataclasses.is_dataclass(value):
        stored = (field.name for field in dataclasses.fields(value) if field.compare)
        return {"$type": type(value).__name__} | {name: encode(getattr(value, name)) for name in stored}
    if isinstance(value, Mapping):  # A name of the user's that starts with $ gets a second one.
        return {"$" * str(key).startswith("$") + str(key): encode(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return encode(value.tolist())
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def write_text(path: str | os.PathLike, text: str) -> None:
    """The file is either whole or as it was."""
    path = Path(path)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write(result: Any, path: str | os.PathLike) -> None:
    document = {"format": FORMAT, "version": VERSION, "result": encode(result)}
    write_text(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def read(path: str | os.PathLike, kinds: Mapping[str, type]) -> Any:
    def decode(fields: dict[str, Any]) -> Any:
        if "$float" in fields:
            return float(fields["$float"])
        if kind := fields.pop("$type", None):
            return kinds[kind](
                **{name: tuple(item) if isinstance(item, list) else item for name, item in fields.items()}
            )
        return {key.removeprefix("$"): item for key, item in fields.items()}

    content = Path(path).read_bytes()
    try:
        header = json.loads(content)
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        if (version := header["version"]) <= VERSION:
            return json.loads(content, object_hook=decode)["result"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(
            f"{path} is not a whole saved result ({error}). Pass a file that a result's save() wrote."
        ) from error
    raise ModelError(f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade bfbridge.")
