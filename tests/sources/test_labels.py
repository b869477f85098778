"""Columns of labels keep each value and its type."""

import json
import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from iobench.core.texts import column_kind
from iobench.sources.label_texts import are_same, as_texts, from_texts
from iobench.sources.labels import joined_column, label_column, typed_column
from iobench.sources.manifest import stored_labels

SCALARS = [st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(st.characters())]
OTHERS = [st.binary(), st.datetimes(), st.dates(), st.times(), st.timedeltas(), st.uuids()]
VALUES = st.recursive(
    st.one_of(*SCALARS, *OTHERS, st.decimals(allow_nan=False)),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.dictionaries(st.sampled_from(["a", "$bytes", 1]), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.lists(VALUES, min_size=1, max_size=4))
def test_objects_come_back_from_their_texts(values):
    column = np.fromiter(values, object)
    restored = from_texts(as_texts(column))
    assert restored.tolist() == values and list(map(type, restored)) == list(map(type, values))
    assert are_same(restored, column)


@given(st.lists(st.one_of(*(st.lists(kind, min_size=1, max_size=3) for kind in SCALARS)), min_size=1))
def test_a_column_is_the_same_however_it_is_cut_into_shards(shards):
    values, firsts = [value for shard in shards for value in shard], np.cumsum([0, *map(len, shards)])
    column = joined_column(list(zip(firsts, map(typed_column, shards))), len(values))
    assert column.tolist() == values and column.dtype == typed_column(values).dtype
    assert [value is True for value in column.tolist()] == [value is True for value in values]


def test_a_lists_texts_are_parsed_only_where_it_has_no_types():
    for texts, expected in {
        "True,false": [True, False],
        "False,": [False, None],
        f"{2**53 + 1},": [2**53 + 1, None],
        "007,1": ["007", "1"],
    }.items():
        assert json.dumps(label_column(texts.split(",")).tolist()) == json.dumps(expected)
    assert label_column(["7", None], are_typed=True).tolist() == ["7", None]
    assert not are_same(np.array([True]), np.array([1]))


def test_texts_are_told_from_objects_under_every_numpy():
    texts, objects = typed_column(["a", "b"]), typed_column(["a", None])
    for column in (texts, texts[[1, 0]], texts[:1], pickle.loads(pickle.dumps(texts))):
        assert column_kind(column) == "T" and stored_labels(column)[1] == {"text": True}
    assert column_kind(objects[:1]) == "O" and stored_labels(objects[:1])[1] == {"text": True, "json": True}
    assert column_kind(joined_column([(0, texts), (2, texts)], 4)) == "T"
