"""What a result records of the dataset."""

import math

from iobench.conversion.chunking import chunks_touched
from iobench.core.crops import Crop
from iobench.diagnosis.contenders.contenders import Contenders
from iobench.results import DatasetFacts
from iobench.survey.summary import Survey
from iobench.system import limits


def _chunk_amplification(survey: Survey, crop: Crop) -> float | None:
    info, array = survey.typical()
    if not array.chunks or not info.size_bytes:
        return None
    read = (1,) * survey.source.options.rows + crop.shape_in(info, "")
    chunks = tuple(map(min, array.chunks, array.info.shape))
    return chunks_touched(array.info.shape, read, chunks) * math.prod(chunks) / math.prod(read)


def dataset_facts(contenders: Contenders) -> DatasetFacts:
    survey, infos = contenders.survey, contenders.survey.item_infos()
    typical, array = survey.typical()
    return DatasetFacts(
        path=contenders.source.path,
        items=contenders.source.count // contenders.samples.fields,
        fields=contenders.samples.fields,
        size_bytes=contenders.dataset_bytes,
        formats=survey.formats,
        dtypes=sorted({info.dtype.name for info in infos}),
        sample_rates=contenders.stored_rates,
        typical_shape=list(typical.shape),
        chunks=list(array.chunks) if array.chunks else None,
        chunk_amplification=_chunk_amplification(survey, contenders.crop),
        unseekable_share=1 - float(survey.facts["seekable"].mean()),
        group_rows=array.group_rows,
        is_size_estimated=contenders.is_size_estimated,
        trainer="nnU-Net" if contenders.samples.plans else "",
        in_memory=limits.is_in_memory(contenders.data_file),
        sample_items=contenders.sample.count,
        sample_bytes=contenders.sample_bytes,
    )
