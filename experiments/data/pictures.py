"""Reads labelled pictures: MNIST's IDX files, an .npz file, or a folder for each class."""

import gzip
import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from compressproj.core.checks import within_limit
from compressproj.core.files import unpacked_bytes

from .. import limits

# A split has pictures of [count, height, width, channels], and labels of [count].
Labelled = tuple[np.ndarray, np.ndarray]

_FORMS = "give a folder of IDX files, an .npz file, or a folder with one folder a class"
_LITTER = {"thumbs.db", "desktop.ini", "__macosx"}  # File managers leave these behind.


def read(path: Path) -> tuple[dict[str, Labelled], list[str]]:
    """Returns the splits and the names of the classes. Only the split "train" is always there."""
    classes = None
    try:
        if path.is_file():
            splits = _npz(path)
        elif list(path.glob("train-images?idx3-ubyte*")):
            stems = {"train": "train", "test": "t10k"}
            splits = {
                s: (_idx(path, f"{n}-images"), _idx(path, f"{n}-labels")) for s, n in stems.items()
            }
        else:
            splits, classes = _folders(path)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot read {path}: {error}; {_FORMS}.") from None
    splits = {
        name: _checked(x, y, f"The {name} split of {path}") for name, (x, y) in splits.items()
    }
    if len(shapes := {x.shape[1:] for x, _ in splits.values()}) > 1:
        raise ValueError(f"{path} has pictures of the shapes {sorted(shapes)}; give them one.")
    count = 1 + max(int(y.max()) for _, y in splits.values())
    within_limit(f"The classes of {path}", count, limits.VOCABULARY, "number them from 0")
    return splits, classes or [str(label) for label in range(count)]


def _checked(x: np.ndarray, y: np.ndarray, what: str) -> Labelled:
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if x.ndim not in (3, 4) or not x.size or y.shape != x.shape[:1]:
        raise ValueError(
            f"{what} has pictures {x.shape} and labels {y.shape}; give [count, height, width] or "
            "[count, height, width, channels], and [count]."
        )
    if (
        y.dtype.kind not in "iu"
        or y.min() < 0
        or x.dtype.kind not in "iuf"
        or not np.isfinite(x).all()
    ):
        raise ValueError(
            f"{what} has {x.dtype} pictures and {y.dtype} labels; give finite pixels, and labels "
            "that are whole numbers from 0."
        )
    return x.reshape(*x.shape[:3], -1), y


def _npz(file: Path) -> dict[str, Labelled]:
    size = unpacked_bytes(file)
    within_limit(f"The bytes in {file}", size, limits.IMAGE_BYTES, "give a part of it")
    with np.load(file) as arrays:
        splits = [s for s in ("train", "valid", "test") if {f"x_{s}", f"y_{s}"} <= set(arrays)]
        if "train" not in splits or len(arrays) != 2 * len(splits):
            raise ValueError(
                f"{file} holds {sorted(arrays)}; give x_train and y_train, and if you like the "
                "same for test and valid."
            )
        return {split: (arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in splits}


def _idx(folder: Path, stem: str) -> np.ndarray:
    if (file := min(folder.glob(f"{stem}?idx?-ubyte*"), default=None)) is None:
        raise ValueError(f"{folder} lacks the IDX file {stem}; add it.")
    with file.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        head = stream.read(4)
        if head not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
            raise ValueError(f"{file} is not an IDX file of bytes; {_FORMS}.")
        shape = [int.from_bytes(stream.read(4), "big") for _ in range(head[3])]
        within_limit(f"The bytes in {file}", math.prod(shape), limits.IMAGE_BYTES, "give fewer")
        data = stream.read(math.prod(shape) + 1)
    if len(data) != math.prod(shape):
        raise ValueError(f"{file} does not hold the {shape} bytes that it names; copy it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _folders(path: Path) -> tuple[dict[str, Labelled], list[str]]:
    roots = {s: path / s for s in ("train", "valid", "test") if (path / s).is_dir()}
    roots = roots if "train" in roots else {"train": path}
    folders = {split: [f for f in _entries(root) if f.is_dir()] for split, root in roots.items()}
    classes = sorted({folder.name for each in folders.values() for folder in each})
    files = {
        split: [f for folder in each for f in _entries(folder)] for split, each in folders.items()
    }
    if len(classes) < 2 or not all(files.values()):
        raise ValueError(f"{path} has no two folders of pictures; {_FORMS}.")
    first, labels = _picture(files["train"][0]), {name: i for i, name in enumerate(classes)}
    size = first.size * sum(map(len, files.values()))
    within_limit(f"The bytes in {path}", size, limits.IMAGE_BYTES, "give fewer or smaller pictures")
    splits = {}
    for split, each in files.items():
        x = np.empty((len(each), *first.shape), np.uint8)
        for index, file in enumerate(each):
            if (picture := _picture(file)).shape != first.shape:
                raise ValueError(
                    f"{file} has the shape {picture.shape}, and {files['train'][0]} has "
                    f"{first.shape}; give all pictures one size."
                )
            x[index] = picture
        splits[split] = x, np.array([labels[file.parent.name] for file in each])
    grey = all((x == x[..., :1]).all() for x, _ in splits.values())
    return {s: (x[..., :1] if grey else x, y) for s, (x, y) in splits.items()}, classes


def _entries(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _LITTER)


def _picture(file: Path) -> np.ndarray:
    """Reads a picture upright, in RGB, and on white where it is transparent."""
    try:
        with Image.open(file) as stored:
            if stored.mode[0] in "IF":
                raise OSError("it has more than 8 bits a channel")
            image = ImageOps.exif_transpose(stored).convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {file} ({error}); remove it, or save it as PNG.") from None
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]
