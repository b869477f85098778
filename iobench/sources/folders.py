"""From the files of a folder to its catalog, with each file accounted for."""

import functools
import posixpath

from iobench.core.hints import option, option_name
from iobench.core.units import format_count
from iobench.core.urls import join
from iobench.formats import registry
from iobench.formats.base import Format, claims_in
from iobench.formats.bundles.tar import CompressedTarFormat, TarFormat
from iobench.formats.npy.reader import RawFormat
from iobench.formats.tables.arrow import is_cache_of_datasets
from iobench.sources import kinds
from iobench.sources.catalog import Skipped
from iobench.sources.conventions import PICKLE, PICKLE_SUFFIX
from iobench.sources.file_catalog import FileCatalog, FileCollector
from iobench.sources.kinds import Found
from iobench.sources.options import SourceOptions
from iobench.sources.patterns import is_excluded, matcher
from iobench.sources.saved import SavedDatasets
from iobench.storage.base import FileSystem

NOT_DATA = "not in a format that iobench reads"
EXCLUDED = "left out as asked"
COMPRESSED = "a compressed tar, which has to be converted first"
_TRAINING_OUTPUT = "the output of a training"


def format_of(name: str, raw: RawFormat | None, options: SourceOptions) -> Format | None:
    if raw is None:
        return registry.by_any_suffix(name)
    if (format := registry.by_suffix(name)) is None:
        return raw if options.pattern or name.lower().endswith(raw.suffixes) else None
    return raw if format.shares_suffix_with_memmaps else format


def passed_over(format: Format) -> str:
    return f"another kind of data; {option('kinds', format.kind)} reads it"


def _suffix(file: str) -> str:
    return posixpath.splitext(file)[1].lower()


def _formats_of(files: list[Found]) -> dict[int, Format]:
    return {id(format): format for _, format in files}


class _Sorter:
    def __init__(self, fs: FileSystem, root: str, options: SourceOptions, skipped: Skipped) -> None:
        self._fs, self._root, self._options, self._skipped = fs, root, options, skipped
        self._unread: list[str] = []

    def data_in(self, found: list[tuple[str, Format | None]]) -> list[Found]:
        files = self._without_training_output(self._readable(found))
        if wanted := self._options.kinds:
            among = {key for key, format in _formats_of(files).items() if kinds.is_among(format, wanted)}
            for file, format in files:
                if id(format) not in among:
                    self._skipped.add(file, passed_over(format))
            files = [found for found in files if id(found[1]) in among]
        elif files:
            files = self._of_one_family(files)
        self._account_for_unread(files)
        return self._without_compressed(files)

    def _readable(self, found: list[tuple[str, Format | None]]) -> list[Found]:
        raw, excluded = self._options.raw_format(), is_excluded(self._options)
        sure, doubtful = list[Found](), list[Found]()
        for file, container in found:
            format = container or format_of(file, raw, self._options)
            if excluded(file):
                self._skipped.add(file, EXCLUDED)
            elif format is not None:
                is_sure = container or type(format).claims is Format.claims
                (sure if is_sure else doubtful).append((file, format))
            elif _suffix(file) in kinds.UNREAD_SUFFIXES:
                self._unread.append(file)
            else:
                self._skipped.add(file, PICKLE if _suffix(file) == PICKLE_SUFFIX else NOT_DATA)
        return sure + self._claimed(doubtful)

    def _claimed(self, files: list[Found]) -> list[Found]:
        """Other programs use some suffixes too. One that is unclaimed among claimed ones is data as well."""
        fs = self._fs
        answers = fs.concurrency(self._root, "claims").each(
            lambda found: claims_in(found[1], fs, join(self._root, found[0])), files
        )
        claimed = [found for found, answer in zip(files, answers) if answer]
        suffixes = {_suffix(file) for file, _ in claimed}
        for (file, format), answer in zip(files, answers):
            if answer:
                continue
            if other := registry.second_choice(file):
                claimed.append((file, other))
            elif _suffix(file) in suffixes and not is_cache_of_datasets(file):
                self._skipped.add_unserved(file, f"not the kind of {format.name} file that iobench reads")
            else:
                self._skipped.add(file, NOT_DATA)
        return claimed

    def _without_training_output(self, files: list[Found]) -> list[Found]:
        """Skip logs and checkpoints, unless there is nothing else or the pattern asks for them."""
        is_output = functools.cache(kinds.is_in_training_output)
        marks = [is_output(file[: file.rfind("/") + 1], format.kind) for file, format in files]
        pattern = self._options.pattern
        if all(marks) or not any(marks) or (pattern and kinds.is_in_training_output(f"{pattern}/", "")):
            return files
        for (file, _), mark in zip(files, marks):
            if mark:
                self._skipped.add(file, _TRAINING_OUTPUT)
        return [found for found, mark in zip(files, marks) if not mark]

    def _of_one_family(self, files: list[Found]) -> list[Found]:
        families = kinds.by_family(files)
        if len(families) > 1 and self._options.pattern:
            families = self._within_pattern(families, self._options.pattern)
        if len(families) > 1:
            families = self._without_by_products(families, files)
        if len(families) > 1 and self._options.pattern and not self._matches_files(files):
            held = " and ".join(sorted(families))
            raise ValueError(
                f"has {held}, in which the pattern may match; say which is the data with {option('kinds')}"
            )
        name = max(families, key=lambda name: kinds.weight(families[name]))
        count = format_count(len(families[name]), "file")
        for other in families.keys() - {name}:
            for file, format in families[other]:
                self._skipped.add_unserved(
                    file,
                    f"{format.kind} beside {count} of {name}, "
                    f"so say which is the data with {option('kinds')}",
                )
        return families[name]

    def _matches_files(self, files: list[Found]) -> bool:
        matches = matcher(self._options.pattern or "")
        return any(matches(file) for file, _ in files)

    def _within_pattern(self, families: dict[str, list[Found]], pattern: str) -> dict[str, list[Found]]:
        """A pattern that matches no file may match inside containers."""
        names = [name for name, files in families.items() if self._matches_files(files)]
        names = names or [name for name, files in families.items() if any(f.holds_many for _, f in files)]
        for name in families.keys() - set(names or families):
            for file, format in families[name]:
                self._skipped.add(file, passed_over(format))
        return {name: families[name] for name in names or families}

    def _without_by_products(
        self, families: dict[str, list[Found]], files: list[Found]
    ) -> dict[str, list[Found]]:
        paths = {file for file, format in files if format.kind == "tar"}
        for folder in {file[: file.rfind("/") + 1] for file, _ in files}:
            paths.update(folder[: end + 1] for end, mark in enumerate(folder) if mark == "/")

        def is_by_product(file: str, format: Format) -> bool:
            return kinds.is_by_product(file, format.kind) or kinds.is_unpacked_beside(
                file, format, paths.__contains__
            )

        # A kind is skipped only if all of its files are named like by-products.
        kept = {name: held for name, held in families.items() if not all(is_by_product(*one) for one in held)}
        for name in families.keys() - (kept or families):
            for file, format in families[name]:
                self._skipped.add(file, passed_over(format))
        return kept or families

    def _account_for_unread(self, files: list[Found]) -> None:
        """Refuse unreadable files that are of the kind being read, or outnumber it. Skip the others."""
        families = kinds.by_family(files) if self._unread else {}
        doubtful = {
            file
            for file in self._unread
            if not (kinds.is_by_product(file, RawFormat.name) or kinds.is_in_training_output(file, ""))
        }
        are_many = not self._options.kinds and 0 < sum(map(kinds.weight, families.values())) <= len(doubtful)
        for file in self._unread:
            reason = NOT_DATA
            if _suffix(file) in RawFormat.suffixes:
                reason = f"perhaps a headerless memmap, which needs its {option_name('dtype')}"
            if file in doubtful and (are_many or kinds.UNREAD_SUFFIXES[_suffix(file)] in families):
                self._skipped.add_unserved(file, reason)
            else:
                self._skipped.add(file, reason)

    def _without_compressed(self, files: list[Found]) -> list[Found]:
        """Where all are compressed, listing them says how to convert them."""
        if not (plain := {file for file, format in files if isinstance(format, TarFormat)}):
            return files
        for file, format in files:
            if not isinstance(format, CompressedTarFormat):
                continue
            if kinds.is_unpacked_beside(file, format, plain.__contains__):
                self._skipped.add(file, "also there unpacked")
            else:
                self._skipped.add_unserved(file, COMPRESSED)
        return [found for found in files if not isinstance(found[1], CompressedTarFormat)]


def list_folder(
    fs: FileSystem,
    root: str,
    found: list[tuple[str, Format | None]],
    options: SourceOptions,
    skipped: Skipped,
) -> FileCatalog:
    """`found` is the walk of the folder."""
    collector, containers = FileCollector(fs, root, skipped), []
    files = _Sorter(fs, root, options, skipped).data_in(found)
    for_column = {key: format.for_column(options.column) for key, format in _formats_of(files).items()}
    for file, format in files:
        if format.holds_many:
            containers.append((file, for_column[id(format)]))
        else:
            collector.add(file, format)
    del files
    saved = SavedDatasets(fs, root, containers)
    collector.add_all(saved.current(containers, skipped))
    # A pattern that matches no file may match inside containers, so the damaged ones must be kept.
    if options.pattern and not any(map(matcher(options.pattern), (file for file, _ in found))):
        skipped.unlisted.update(collector.unlisted)
    return saved.arranged(collector.catalog(sort=True))
