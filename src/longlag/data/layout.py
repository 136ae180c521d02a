"""Which split and class each file of a data set belongs to, from its name and its folders."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from longlag.data.examples import SPLIT_NAMES, label_key, split_of
from longlag.data.files import File, leave_out
from longlag.errors import LonglagError
from longlag.task import Split


def split_files(files: Sequence[File], formats: Sequence[str] = ()) -> dict[Split, File]:
    """Each split's file; a lone file is `train`. Of one name in several `formats`, the first counts."""
    files = [file for file in files if not file.is_note] or files
    if len(files) == 1:
        return {"train": files[0]}
    found: dict[Split, File] = {}
    for file in sorted(files, key=lambda file: formats.index(file.suffix) if formats else 0):
        split = split_of(file.stem) or split_of(" ".join(file.parts[:-1]))
        if split is None:
            leave_out([file], "its name does not say train, dev or test")
            continue
        first = found.setdefault(split, file)
        if first is not file and not (
            formats and (first.parts[:-1], first.stem) == (file.parts[:-1], file.stem)
        ):
            raise LonglagError(f"Both {first} and {file} could be the {split} split. Name a folder with one.")
    if "train" not in found:
        raise LonglagError(
            f"Found {len(files)} files, such as {files[0]}, but none with 'train' in its name. "
            "Name one file, or a folder of train, dev and test files."
        )
    return found


def with_test_file(path: Path) -> list[Path]:
    """`path`, and NAME_TEST beside it if it is an archive's NAME_TRAIN."""
    test = path.with_name(path.name.replace("_TRAIN", "_TEST")) if "_TRAIN" in path.name else path
    return [path, test] if test != path and test.is_file() else [path]


def classes_by_name(files: Sequence[File]) -> list[tuple[Split, str, File]]:
    """The split and class of files that hold a class each, or nothing if the names do not show classes.

    The class is what sets a name apart: `pos` in pos.txt, train_pos.txt, train/pos.txt or reviews.pos.
    """
    paths = [re.findall(r"[^\W_]+|/", "/".join(file.parts).removesuffix(".gz")) for file in files]
    shared = set.intersection(*map(set, paths))
    found = []
    for file, words in zip(files, paths, strict=True):
        own = [word for word in words if word not in shared and word.lower() not in SPLIT_NAMES]
        if not own or any(word in own for part in file.parts[:-1] for word in re.findall(r"[^\W_]+", part)):
            return []
        found.append((split_of(" ".join(file.parts)) or "train", " ".join(own), file))
    classes = [label for split, label, _ in found if split == "train"]
    return found if len(classes) > 1 and {label for _, label, _ in found} == set(classes) else []


def class_files(files: Sequence[File]) -> Iterator[tuple[Split, str, File]]:
    """The split and class of files laid out as CLASS/FILE or SPLIT/CLASS/FILE."""
    # Folders that hold everything, as in an archive, say nothing. Files beside them are notes.
    skip = 0
    while len({file.parts[skip] for file in files if len(file.parts) > skip + 1}) == 1:
        if not any(len(file.parts) > skip + 2 for file in files):
            break
        skip += 1
    tops = {file.parts[skip]: split_of(file.parts[skip]) for file in files if len(file.parts) > skip + 1}
    nested = {tops[file.parts[skip]] for file in files if len(file.parts) > skip + 2} - {None}
    by_split = bool(tops) and (len(nested) > 1 or {top.lower() for top in tops} <= SPLIT_NAMES.keys())
    if by_split:
        beside = {file.name for file in files if len(file.parts) > skip + 1 and not tops[file.parts[skip]]}
        leave_out([file for file in files if file.name in beside], "it is not in a train, dev or test folder")
        files = [file for file in files if file.name not in beside]
    at = skip + by_split
    leave_out([file for file in files if len(file.parts) <= at + 1], "it is not in a class's folder")
    names: dict[tuple[Split, str], str] = {}
    for file in files:
        if len(file.parts) > at + 1:
            split, label = (by_split and tops[file.parts[skip]]) or "train", file.parts[at]
            if (other := names.setdefault((split, label_key(label)), label)) != label:
                raise LonglagError(
                    f"{file}: the folders {other!r} and {label!r} would be one class. Rename one."
                )
            yield split, label, file
