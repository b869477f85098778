"""The Python that makes a contender's loader. A report prints it, and a trial runs it."""

from collections.abc import Mapping
from dataclasses import dataclass

from iobench.core.crops import Crop
from iobench.core.resizing import ResizedCrop
from iobench.diagnosis.contenders.forms import Form
from iobench.diagnosis.contenders.workload import Batching

_COLLATES = {"stack": "", "pad": ", collate_fn=iobench.pad_collate", "list": ", collate_fn=list"}
_IMPORT_BASELINES = "from iobench.diagnosis.contenders import baselines"


def iobench_code(source: str, batching: Batching, batch_size: int, options: Mapping[str, object]) -> str:
    """`source` is an expression, and `{workers}` is left to be filled in."""
    crop, resize, arguments = batching.crop, batching.resize, dict[str, object]()
    if crop != Crop():
        arguments["crop"] = str(crop) if crop.seconds else crop.lengths
    if isinstance(resize, ResizedCrop):
        source += (
            f", crop=iobench.ResizedCrop({resize.size[0] if len(set(resize.size)) == 1 else resize.size})"
        )
    else:
        arguments["resize"] = resize
    arguments |= {name: value for name, value in vars(batching.changes).items() if value}
    arguments |= options
    collate = _COLLATES[batching.stacking]
    listed = "".join(f", {name}={value!r}" for name, value in arguments.items() if value is not None)
    return (
        f"import iobench\ndataset = iobench.Dataset({source}{listed})\n"
        f"loader = iobench.Loader(dataset, batch_size={batch_size}{collate}, {{workers}})"
    )


@dataclass
class Entrant:
    """A contender as it is tried: iobench, or else one of the `baselines`, on one form of the data."""

    form: Form
    library: str | None = None
    reads_nothing: bool = False
    stored_share: float = 1
    """What a sample takes on the disk, as a share of what it delivers."""

    @property
    def is_iobench(self) -> bool:
        return self.library is None and not self.reads_nothing

    def code(self, batch_size: int, length: int | None) -> str:
        """iobench's is what the report prints, but for the part of the data that stands in for the path."""
        if self.is_iobench:
            code = iobench_code("data.readers()", self.form.batching, batch_size, {"length": length})
            return f"{code}\ndata.described(dataset)"
        kind, arguments = ("Nothing", "") if self.reads_nothing else ("ThroughLibrary", f", {self.library!r}")
        if self.form.batching.resize and not self.reads_nothing:
            kind = "ResizedByPillow"
        return (
            f"import torch\n{_IMPORT_BASELINES}\ndataset = baselines.{kind}(data, {length}{arguments})\n"
            f"loader = torch.utils.data.DataLoader(dataset, {batch_size}, True, collate_fn=dataset.collate, "
            "{workers})"
        )

    def check_code(self) -> str:
        return f"{_IMPORT_BASELINES}\nbaselines.check(data, {self.library!r})"
