"""Writes a model's files into a folder, all of them or none."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ...errors import UnsupportedError
from .files import MODELOPT_CONFIG, Tensors, json_bytes, json_in
from .stored import Named

# A reader starts from one of these.
_ENTRIES = (Path(SAFE_WEIGHTS_INDEX_NAME), Path(SAFE_WEIGHTS_NAME))


def write_shards(tensors: Named, folder: Path, most_bytes: int) -> list[Path]:
    """Gives the files: one, or shards that have an index. It holds one shard at a time."""
    numbers: dict[str, int] = {}  # each tensor's shard
    shard: Tensors = {}
    count, size, total = 1, 0, 0
    for key, tensor in tensors:
        if key in numbers:
            raise UnsupportedError(f"two of the model's tensors would be saved as {key}")
        if shard and size + tensor.nbytes > most_bytes:
            save_file(shard, folder / str(count), {"format": "pt"})
            shard, count, size = {}, count + 1, 0
        # safetensors refuses tensors that share memory, as tied ones and the pieces of a stack do.
        shard[key], numbers[key] = tensor.clone(memory_format=torch.contiguous_format), count
        size, total = size + tensor.nbytes, total + tensor.nbytes
    save_file(shard, folder / str(count), {"format": "pt"})
    if count == 1:
        return [(folder / "1").rename(folder / SAFE_WEIGHTS_NAME)]
    names = {number: f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)}
    weight_map = {key: names[numbers[key]] for key in sorted(numbers)}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_bytes(json_bytes(index))
    return [(folder / str(number)).rename(folder / name) for number, name in names.items()]


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files replace the model in `folder` if the block ends well."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    # Inside, so that it is on the same file system, and every move is a rename.
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = scratch / "new", scratch / "old"
    moved: list[tuple[Path, Path]] = []
    try:
        new.mkdir()
        yield new
        for source, target in _moves(new, folder, old):
            target.parent.mkdir(parents=True, exist_ok=True)
            moved.append((source, target))
            os.rename(source, target)
        _flush(folder)
    except BaseException:
        # If this fails too, the scratch folder stays, with the old files in it.
        for source, target in reversed(moved):
            if not os.path.lexists(source):
                os.rename(target, source)
        shutil.rmtree(scratch)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
        raise
    shutil.rmtree(scratch)


def _old_shards(folder: Path) -> set[Path]:
    shards = {file.relative_to(folder) for file in folder.glob("model-*-of-*.safetensors")}
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        listed = {Path(name) for name in json_in(index).get("weight_map", {}).values()}
        inside = (name for name in listed if not name.is_absolute() and ".." not in name.parts)
        shards |= {name for name in inside if name.suffix == ".safetensors"}
    return shards


def _moves(new: Path, folder: Path, old: Path) -> list[tuple[Path, Path]]:
    """The old entry goes first and the new one comes last, so no crash leaves a mixture that loads."""
    arriving = [file.relative_to(new) for file in new.rglob("*") if file.is_file()]
    arriving.sort(key=lambda name: name in _ENTRIES)
    for name in arriving:
        _flush(new / name)
    replaced = dict.fromkeys([*_ENTRIES, *arriving, *_old_shards(folder), Path(MODELOPT_CONFIG)])
    leaving = [name for name in replaced if os.path.lexists(folder / name)]
    for name in leaving:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, where a file of the model must go")
    return [(folder / name, old / name) for name in leaving] + [
        (new / name, folder / name) for name in arriving
    ]
