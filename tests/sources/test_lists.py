"""File lists as trainers, Windows and spreadsheets write them."""

import json
import os

import numpy as np
import pytest
import soundfile

import iobench

A, B, C = PATHS = ["id1/a.wav", "id1/b.wav", "id2/c.wav"]
SPEAKERS = {"speaker": ["x", "x", "y"]}


@pytest.fixture
def open_list(tmp_path):
    def open_list(text, name="list.txt", files=PATHS, **options):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(tmp_path / file, np.arange(800, dtype=np.int16), 100, format="WAV")
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return iobench.open(tmp_path / name, **options)

    return open_list


def labels_of(reader):
    return {name: column.tolist() for name, column in reader.labels.items()}


TABLES = {
    "plain": (f"{A}\n{B}\n{C}", {}),
    "plain with a header": (f"path\n{A}\n{B}\npath\n{C}", {}),
    "copied as paths": (f'"{A}"\n"{B}"\n"{C}"', {}),
    "voxceleb": (f"x {A}\nx  {B}\ny {C} ", SPEAKERS),
    "path and label": (f"{A} 3\n{B} 4\n{C} 5", {"label": [3, 4, 5]}),
    "path and words": (f"{A} a, b\n{B} c, d\n{C} e", {"label": ["a, b", "c, d", "e"]}),
    "three words": (f"u x {A}\nv x {B}\nw y {C}", {"column1": ["u", "v", "w"], "column2": ["x", "x", "y"]}),
    "csv": (f"path,speaker\n{A},x\n{B},x\n{C},y", SPEAKERS),
    "semicolons": (f"sep=;\nDatei;Dauer\n{A};1,5\n;\n{B};2\n{C};0,25", {"Dauer": [1.5, 2, 0.25]}),
    "padded title": (f"Speakers of 2024,\n,\npath,speaker\n{A},x\n{B},x\n{C},y", SPEAKERS),
    "title with a comma": (f"Train set, 2024\nx,{A}\nx,{B}\ny,{C}", SPEAKERS),
    "units": (f"path,length\n,(s)\n{A},1\n{B},2\n{C},3", {"length": [1, 2, 3]}),
    "units and tabs": (f"path\tn\n\t-\n{A}\t1\n{B}\t2\n{C}\t3", {"n": [1, 2, 3]}),
    "number sign": (f"#,path\n1,{A}\n2,{B}\n3,{C}", {"#": [1, 2, 3]}),
    "number sign and tabs": (f"#\tpath\n1\t{A}\n2\t{B}\n3\t{C}", {"#": [1, 2, 3]}),
    "cells like comments": (f'tag,path\n"# 1",{A}\n#,{B}\n",",{C}', {"tag": ["# 1", "#", ","]}),
    "dotted header": (f"audio.path,speaker\n{A},x\n{B},x\n{C},y", SPEAKERS),
    "pandas index": (f",path\n0,{A}\n1,{B}\n2,{C}", {"column1": [0, 1, 2]}),
    "quoted lines": (f'path,t\n{A},"1\n\n# 2"\n{B},"a ""b"""\n{C},', {"t": ["1\n\n# 2", 'a "b"', ""]}),
    "quoted tabs": (f'"path"\t"speaker"\n"{A}"\t"x"\n"{B}"\t"x"\n"{C}"\t"y"', SPEAKERS),
    "stray quotes": (f'text\tpath\n"a\t{A}\n"b" c\t{B}\n"d\t{C}', {"text": ['"a', '"b" c', '"d']}),
    "trimmed tabs": (f"path\tage\n{A}\n{B}\tteens\n{C}", {"age": ["", "teens", ""]}),
    "joined": (f"path,speaker\n{A},x\n\ufeffpath,speaker\n{B},x\n{C},y", SPEAKERS),
    "tabs as pandas quotes them": (
        f'path\tt\n{A}\t"one.\nTwo."\n{B}\t"a\tb"\n{C}\tc',
        {"t": ["one.\nTwo.", "a\tb", "c"]},
    ),
    "leading zeros": (f"path,n\n{A},007\n{B},7\n{C},70", {"n": ["007", "7", "70"]}),
}
SAVED = {
    "as typed": lambda text: text,
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("/", "\\") + "\r\n\r\n",
    "under a title": lambda text: f"\nAll the clips that we have\n# made by hand\n\n{text}\n",
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("table", TABLES)
def test_a_table_gives_the_same_items_however_it_is_saved(open_list, table, saved):
    text, labels = TABLES[table]
    reader = open_list(SAVED[saved](text))
    assert (reader.keys, labels_of(reader)) == (PATHS, labels)


@pytest.mark.parametrize(
    "files",
    [
        ["old a.wav", "old b.wav"],
        ["a.wav", "my clips/b c.wav", "my clips/d.wav", "my clips/e.wav", "my clips/f.wav"],
        ["Smith, J/é.WAV", "Jones, K/語.wav"],
        ["id1/no-suffix", "take 2.xyz", "a.wav"],
        ["[live] a.wav", "{b}.wav"],
        ["one", "two"],
    ],
)
def test_a_line_that_names_a_file_is_that_file(open_list, files):
    reader = open_list("\n".join(files), files=[*files, "a.wav", "b.wav"])
    assert (reader.keys, labels_of(reader)) == (files, {})
    assert reader.read(0).shape == (1, 800)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{A}\nx {B}\ny {C}\nz {C}\nz {A}", "line 1 has 1 cells"),
        (f"path,text\n{A},a\n{B},b, c\n{C},d", "line 3 has 3 cells"),
        (f'path,text\n{A},"a\n{B},b\n{C},c', "line 2 opens a quote"),
        (f'path,text\n{A},a\n{B},"b\n{C},c"d"', "line 3 opens a quote"),
        (f"path,n\n,1\n{B},2\n{C},3", "line 2 has no path"),
        (f"c\tpath\tt\tn\nx\t\ta\t1\nx\t{B}\tb\t2\nx\t{C}\tc\t3", "line 2 has no path"),
        (f"path,n\nlost,1\n{B},2\n{C},3", "line 2 has 'lost'"),
        (f"path,n\n{A},1\n\nTotal,1", "line 4 has 'Total'"),
        (f"1 {A} {B}\n0 {A} {C}", "several columns of paths"),
        (f"{A} {B} 1\n{A} {C} 0", "several columns of paths"),
        (f"u1 {A}\nu2 sox {B} -t wav - |", "line 2 is a shell command"),
        (f"path,offset,duration\n{A},1 min,2", "'offset', '1 min' is not a time"),
        (f"lost,1\n{B},2\n{C},3", "line 1 has 'lost'"),
        ("photo,depth\na.jpg,a.npy", r"several columns of paths \(photo, depth"),
        ("a,b\n" + f"{A},\n" * 99 + f"{A},{B}", "several columns of paths"),
        (json.dumps([{"a": A}, {"a": A, "b": B}]), "several columns of paths"),
        (f'{{"audio_filepath": "{A}"}}\n{{"audio_filepath": ', "line 2 is not a JSON object"),
        (f"{A}\n".encode("utf-16"), "save it as UTF-8"),
        ("\n \n", "empty list"),
        ("some notes\nand more", "no column of paths"),
    ],
)
def test_an_unclear_list_is_refused_with_its_cause(open_list, text, cause):
    with pytest.raises(iobench.Error, match=f"list.txt: .*{cause}"):
        open_list(text)


@pytest.mark.parametrize("column", ["Clean", 2, "2"])
def test_column_chooses_among_paths(open_list, column):
    reader = open_list(f"noisy,clean\n{A},{B}\n{A},{C}", column=column)
    assert (reader.keys, labels_of(reader)) == ([B, C], {"noisy": [A, A]})


def test_kaldi_ids_find_their_items(open_list):
    reader = open_list(f"u1 {A}\nu2 {C}", "wav.scp")
    assert (reader.keys, labels_of(reader)) == ([A, C], {"id": ["u1", "u2"]})
    assert reader.read("u2").shape == (1, 800)


@pytest.mark.parametrize("above", ["", "LJ Speech 1.1||\n", "id|text|normalized_text\n"])
def test_ljspeech_ids_lead_to_the_wavs_folder_and_a_missing_file_keeps_its_row(open_list, above):
    text = f'{above}LJ-1|"Hi," he said|hi\nLJ-2|In 1999.|in\nLJ-3|"No|no'
    reader = open_list(text, "metadata.csv", ["wavs/LJ-2.wav", "wavs/LJ-3.wav"])
    assert reader.keys == [f"wavs/LJ-{number}.wav" for number in (1, 2, 3)]
    assert reader.labels["text"].tolist() == ['"Hi," he said', "In 1999.", '"No']


def test_common_voice_paths_lead_to_the_clips_folder(open_list):
    reader = open_list('client_id\tpath\tSentence\nc\ta.mp3\t"Open\n', "train.tsv", ["clips/a.mp3"])
    assert reader.keys == ["clips/a.mp3"]
    assert "sentence" in reader.labels
    assert reader.labels["sentence"].tolist() == ['"Open']


@pytest.mark.parametrize(
    ("entries", "segments"),
    [
        (
            [{"offset": 1.5, "duration": 2}, {"duration": 8.0}, {"offset": 7}],
            [(150, 350), (0, 800), (700, 800)],
        ),
        ([{"offset": 1}, {"offset": 2.5}], [(100, 800), (250, 800)]),
        ([{"offset": None, "duration": 8}], [(0, 800)]),
    ],
)
@pytest.mark.parametrize("as_array", [False, True])
def test_a_nemo_offset_selects_a_segment(open_list, entries, segments, as_array):
    entries = [{"audio_filepath": A, **entry} for entry in entries]
    reader = open_list(json.dumps(entries, indent=1) if as_array else "\n".join(map(json.dumps, entries)))
    for position, segment in enumerate(segments):
        assert (reader.read(position)[0] * 2**15).tolist() == list(range(*segment))


def test_root_places_the_paths_and_a_missing_file_is_named(open_list, tmp_path):
    reader = open_list("x a.wav\nx gone.wav", root=tmp_path / "id1")
    assert reader.read("a.wav").shape == (1, 800)
    with pytest.raises(iobench.Error, match=r"gone\.wav: No such file"):
        reader.read(1)


def test_opening_a_list_probes_only_a_few_files(open_list, monkeypatch):
    probes, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **flags: probes.append(path) or stat(path, **flags))
    assert len(open_list("\n".join(f"x {number}.wav" for number in range(5000)), files=[])) == 5000
    assert len(probes) < 200


def test_paths_are_tidied_and_each_keeps_its_own_format(open_list, tmp_path):
    np.save(tmp_path / "d.npy", np.arange(3))
    reader = open_list(f"./{A}\n{tmp_path / B}\nid2//c.wav\nd.npy")
    assert reader.keys == [*PATHS, "d.npy"]
    assert [reader.info(item).shape for item in range(4)] == [(1, 800)] * 3 + [(3,)]


@pytest.mark.parametrize("gap", ["NaN", "NA", "nan", "#N/A", ""])
def test_a_gap_leaves_numbers_numbers_and_words_words(open_list, gap):
    labels = open_list(f"path,n,land\n{A},1,DE\n{B},{gap},{gap}\n{C},2.5,FR").labels
    np.testing.assert_array_equal(labels["n"], [1, np.nan, 2.5])
    assert labels["land"].tolist() == ["DE", gap, "FR"]


@pytest.mark.parametrize("word", ["wav", "mat", ".flac", "nii.gz"])
def test_a_suffix_alone_is_no_path(open_list, word):
    assert open_list(f"kind,clip\n{word},{A}\n{word},{B}").keys == [A, B]
    assert open_list(json.dumps({"kind": word, "clip": A})).keys == [A]


def test_json_labels_keep_their_types(open_list):
    rows = [{"path": A, "ok": False, "n": "7", "age": None}, {"path": B, "ok": True, "n": "8", "age": 3}]
    labels = labels_of(open_list("\n".join(map(json.dumps, rows))))
    assert repr(labels) == repr({"ok": [False, True], "n": ["7", "8"], "age": [None, 3]})


@pytest.mark.parametrize(
    ("text", "key"), [("depth,file_name\na.npy,a.jpg", "a.jpg"), ("cover,song\na.jpg,a.wav", "a.wav")]
)
def test_the_column_of_items_does_not_hang_on_its_place(open_list, text, key):
    assert open_list(text).keys == [key]


def test_paths_start_where_all_of_them_are_found(open_list):
    names = [f"{number}.wav" for number in range(9)]
    assert open_list("\n".join(names), files=[f"clips/{name}" for name in names[4:]]).keys[0] == "clips/0.wav"
    files = [*names[:4], *(f"clips/{name}" for name in names)]
    assert open_list("\n".join(names), files=files).keys[0] == "clips/0.wav"


def test_column_chooses_among_columns_of_ids(open_list):
    with pytest.raises(iobench.Error, match="several columns of paths"):
        open_list("noisy,clean\nn1,c1\nn2,c2", files=["wavs/n1.wav", "wavs/c1.wav"])
    reader = open_list("noisy,clean\nn1,c1\nn2,c2", files=["wavs/n1.wav", "wavs/c1.wav"], column="clean")
    assert reader.keys == ["wavs/c1.wav", "wavs/c2.wav"]


def test_an_id_that_is_also_another_rows_file_is_named(open_list):
    reader = open_list("b a.wav\nc b.wav", "wav.scp", ["a.wav", "b.wav"])
    with pytest.raises(iobench.Error, match="and the id of the row of"):
        assert reader.read("b").shape == (1, 800)
