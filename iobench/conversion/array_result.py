"""A finished conversion to arrays. It is checked value by value."""

from iobench.conversion.comparing import compare
from iobench.conversion.outcomes import Progress
from iobench.conversion.output import Problems, Result
from iobench.conversion.read_back import check_arrays, check_container
from iobench.conversion.settings import Changes
from iobench.conversion.sidecars import compare_sidecars
from iobench.core.errors import Error, UnavailableError
from iobench.core.urls import base_name
from iobench.reading.source import Source
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.manifest import OWN_ARRAY
from iobench.sources.options import SourceOptions
from iobench.storage.base import FileSystem
from iobench.system.workers import Workers


class ArrayResult(Result):
    def __init__(self, stored: Source, catalog: ConvertedCatalog) -> None:
        self._stored, self._catalog = stored, catalog
        self.header = catalog.manifest.header
        self.is_packed = bool((catalog.columns["start"] != OWN_ARRAY).any())

    @classmethod
    def of(cls, stored: Source) -> "ArrayResult | None":
        """Return `None` for anything but the whole of a conversion to arrays."""
        if isinstance(stored.catalog, ConvertedCatalog) and stored.catalog.is_whole:
            return cls(stored, stored.catalog)
        return None

    @classmethod
    def open(cls, fs: FileSystem, path: str) -> "ArrayResult | None":
        try:
            return cls.of(Source.open(path, SourceOptions(unpack=False), fs))
        except UnavailableError:
            raise
        except Error:
            return None

    def read_back(self, workers: Workers, progress: Progress) -> dict[int, Problems]:
        problems = check_arrays(self._catalog, workers, progress)
        self._stored.close()
        return problems

    def check(self, workers: Workers, progress: Progress) -> Problems:
        return super().check(workers, progress) | check_container(self._catalog)

    def compare(self, source: Source, workers: Workers, progress: Progress) -> Problems:
        changes = Changes(**self.header.request.get("changes", {}))
        problems = compare(source, self._stored, changes, self.header.skipped, workers, progress)
        self._stored.close()
        return problems | self.compare_sidecars(source)

    def compare_sidecars(self, source: Source) -> Problems:
        return compare_sidecars(source, self._catalog)

    def compare_names(self, source: Source) -> Problems:
        added = [name for name in self._catalog.labels if name not in source.catalog.labels]
        problems = {f"the label {name}": "is not in the source" for name in added}
        keys = [key for key in source.catalog.keys if key not in self.header.skipped]
        if keys != [base_name(source.path)]:  # a lone file is named by its path, which may move
            problems |= {
                new: f"was {old}" for new, old in zip(keys, self._catalog.former_keys()) if new != old
            }
        return problems
