"""A list says which segment of a file it means. That is read, or the list is refused."""

import errno
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

import iobench
from iobench.core.errors import UnavailableError

pytestmark = pytest.mark.filterwarnings("error::iobench.DataWarning")
RATE, FRAMES = 4000, 24000
WHOLE = (0, FRAMES)
BOTH = [(2000, 8000), (12000, 20000)]


@pytest.fixture(autouse=True)
def recordings(tmp_path, monkeypatch):
    """Each sample holds its own position, and the second channel its negative."""
    monkeypatch.chdir(tmp_path)
    ramp = np.arange(FRAMES, dtype=np.int16)
    soundfile.write("a.wav", ramp, RATE)
    soundfile.write("b.wav", ramp, RATE)
    soundfile.write("stereo.wav", np.column_stack((ramp, -ramp)), RATE)


def listed(text, name="list.csv", **options):
    if not isinstance(text, str):
        text = "\n".join(map(json.dumps, text))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return iobench.open(name, **options)


def bounds(reader):
    """Read by key, so that two items with one key would show."""
    ramps = [np.rint(reader.read(key)[0] * 2**15).astype(int) for key in reader.keys]
    assert all((np.abs(np.diff(ramp)) == 1).all() for ramp in ramps)
    return [(ramp[0], ramp[0] + np.sign(ramp[-1]) * len(ramp)) for ramp in ramps]


def table(names, first, second):
    return f"path,{names}\na.wav,{first}\na.wav,{second}"


@pytest.mark.parametrize(
    ("names", "first", "second"),
    [
        *[
            (names, "0.5,2", "3,5")
            for names in ("start,end", "Begin,END", "start_time,end_time", "onset,offset", "tStart,tEnd")
        ],
        ("starttime,stoptime", "0.5,2", "3,5"),
        ("starts,ends", "0.5,2", "3,5"),
        ("Start (s),End (s)", ".5,2", "3,5"),
        ("start_sec,end_sec", "0.5,2", "3,5"),
        ("offset,end", "0.5,2", "3,5"),
        ("start_ms,end_ms", "500,2000", "3000,5000"),
        ("offset_ms,duration_s", "500,1.5", "3000,2"),
        ("start_sample,end_sample", "2000,8000", "12000,20000"),
        ("start_sample,num_samples", "2000,6000", "12000,8000"),
        ("start,duration", "0.5,1.5", "3,2"),
        ("OFFSET,Duration", "0.5,1.5", "3,2"),
        ("onset,offset,duration", "0.5,2,1.5", "3,5,2"),
        ("start,offset,duration", "0.5,2,1.5", "3,5,2"),
        ("offset,duration,end", "0.5,1.5,2", "3,2,5"),
        ("start,end,duration", "0.5,2,6", "3,5,6"),
        ("start,end", "0:00:00.5,0:02", "00:03,00:00:05"),
        ("start,end", '"00:00:00,500","00:00:02,000"', "0:03,0:05"),
        ("start,end", '"0,5",2', "3,5"),
        ("t_start,t_end,word_start,word_end", "0.5,2,1,1.5", "3,5,4,4.5"),
        ("start_sample,end_sample,start,end", "2000,8000,0.5,2", "12000,20000,3,5"),
    ],
)
def test_columns_with_a_clear_unit_are_applied(names, first, second):
    assert bounds(listed(table(names, first, second))) == BOTH


def test_a_missing_end_is_the_end_of_the_file():
    rows = ["1.5,-1", "2.5,", "NA,NA", "0,0"]
    reader = listed("path,start,end\n" + "\n".join(f"a.wav,{row}" for row in rows))
    assert bounds(reader) == [(6000, FRAMES), (10000, FRAMES), WHOLE, WHOLE]
    with pytest.raises(iobench.Error, match="has 'end' but no 'start'"):
        listed(table("start,end", ",0.5", "3,5"))


@pytest.mark.parametrize(
    ("names", "first", "second", "chosen"),
    [
        ("t0,t1", "0.5,2", "3,5", "start_s=t0,end_s=t1"),
        ("start,end", "500,2000", "3000,5000", "start_ms=start, end_ms=END"),
        ("pos,len", "2000,6000", "12000,8000", "start_sample=pos,duration_sample=len"),
        ("start,end,von,bis", "1,2.5,0.5,2", "1,2.5,3,5", "start_s=von,end_s=bis"),
    ],
)
def test_segments_names_the_columns_and_their_unit(names, first, second, chosen):
    assert bounds(listed(table(names, first, second), segments=chosen)) == BOTH


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [("t0,t1", "'t0' does not say"), ("start_s=t", "no column 't'"), ("end_s=t1", "no start")],
)
def test_a_faulty_choice_of_columns_is_refused(chosen, cause):
    with pytest.raises(iobench.Error, match=cause):
        listed(table("t0,t1", "0.5,2", "3,5"), segments=chosen)


def assert_asks(text, cause=""):
    with pytest.raises(iobench.Error, match=f"list.csv: .*{cause}.*segments='start_s=.*segments='none'"):
        listed(text)
    assert set(bounds(listed(text, segments="none"))) == {WHOLE}


@pytest.mark.parametrize(
    ("names", "first", "second", "cause"),
    [
        ("start,end", "1,2", "3,5", "'start' and 'end' .* unit"),
        ("start,end", "2000,8000", "12000,20000", "'start' and 'end' .* unit"),
        ("start_frame,end_frame", "1,2", "3,5", "unit"),
        ("start,num_samples", "0.5,6000", "3,8000", "unit"),
        ("start,end,start_ms,end_ms", "0.5,2,0,10", "3,5,0,10", "other times"),
        ("offset", "0.5", "3", "'offset'"),
        ("noise_start,noise_end", "0.5,2", "3,5", "'noise_start' and 'noise_end'"),
        ("segment", "0.5-2", "3-5", "'segment'"),
        ("von,bis", "0.5,2", "3,5", "'von' and 'bis'"),
        ("von,bis", "0:01,0:02", "0:03,0:05", "'von' and 'bis'"),
        ("t,dur", "0.5,0.2", "3,1", "'t' and 'dur'"),
    ],
)
def test_times_that_are_not_clear_are_refused(names, first, second, cause):
    assert_asks(table(names, first, second), cause)


@pytest.mark.parametrize(
    ("names", "times"), [("start_sample,end_sample", "2.000,8.000"), ("start,end", '500,"2,000"')]
)
def test_a_mark_that_may_count_thousands_is_refused(names, times):
    with pytest.raises(iobench.Error, match="thousands"):
        listed(f"path,{names}\na.wav,{times}")


def test_the_last_of_many_rows_counts_as_much_as_the_first():
    rows = "path,start,end\n" + "a.wav,1,2\n" * 5000
    assert listed(f"{rows}a.wav,1,2.5").info(0).shape == (1, RATE)
    with pytest.raises(iobench.Error, match="'2 s' is not a time"):
        listed(f"{rows}a.wav,1.5,2 s")


def test_clips_that_are_cut_already_are_read_whole_and_each_is_tested():
    assert bounds(listed("path,start,end\na.wav,0,6.0\nb.wav,58.5,64.5")) == [WHOLE] * 2
    for rows in ("a.wav,1,2.0\nb.wav,58.5,64.5", "a.wav,6,12.0\na.wav,0,6", "a.wav,500.0,2000.0"):
        with pytest.raises(iobench.Error, match=r"a\.wav: is 6.00 s long.*segments='none'"):
            listed(f"path,start,end\n{rows}").read(0)


@pytest.mark.parametrize(
    "text",
    [
        "a.wav 0 2\na.wav 2 2",
        "a.wav 0.5 2.0\nb.wav 3 5",
        "a.wav,0,8000\na.wav,8000,9000",
        "# path start end\na.wav 1 2\nb.wav 3 5",
    ],
)
def test_times_without_a_header_are_refused(text):
    assert_asks(text)


def test_other_columns_pass_in_silence():
    reader = listed("path,duration,start_date,time_to_event,channel\na.wav,2.5,2024-01-02,3,0\nb.wav,6,,4,0")
    assert (reader.keys, bounds(reader)) == (["a.wav", "b.wav"], [WHOLE] * 2)


def test_times_are_refused_for_an_array_and_are_labels_of_a_picture():
    np.save("x.npy", np.arange(9))
    with pytest.raises(iobench.Error, match=r"not audio.*segments='none'"):
        listed("path,start_s,end_s\nx.npy,2,4").read(0)
    assert listed("path,start,end,xmin,xmax\nx.png,2,4,1,9").labels["end"].tolist() == [4]


def test_nemo_reads_no_more_than_a_duration():
    rows = [{"audio_filepath": "a.wav", "duration": 2}, {"audio_filepath": "b.wav", "duration": 5.99}]
    assert bounds(listed(rows)) == [(0, 8000), WHOLE]


@pytest.mark.parametrize("times", ["5,4", "5,9", "-1,2", "1,inf"])
def test_one_impossible_segment_fails_alone(times):
    reader = listed(table("start_s,end_s", "0.5,2", times))
    assert reader.read(0).shape == (1, 6000)
    with pytest.raises(iobench.Error, match=r"a\.wav"):
        reader.read(1)


def test_a_nemo_line_without_an_offset_keeps_its_duration_unless_that_is_the_files():
    rows = [{"duration": 2}, {"duration": 5.99}, {"offset": 3, "duration": 2}]
    assert bounds(listed([{"audio_filepath": "a.wav", **row} for row in rows])) == [
        (0, 8000),
        WHOLE,
        BOTH[1],
    ]


def test_speechbrain_counts_samples():
    text = "ID,duration,wav,start,stop,wav_format\nu,6.0,a.wav,2000,8000,wav\nv,6.0,a.wav,3000,3000,wav"
    assert bounds(listed(text)) == [BOTH[0], (3000, FRAMES)]


@pytest.mark.parametrize("indent", [None, 2])
def test_speechbrain_json_is_keyed_by_id_and_leaves_its_root_open(indent):
    entries = {
        "u": {"wav": {"file": "{data_root}/a.wav", "start": 2000, "stop": 8000}, "spk": "x"},
        "v": {"wav": "{data_root}/b.wav", "spk": "y"},
    }
    reader = listed(json.dumps(entries, indent=indent), "lists/train.json", root=".")
    assert (bounds(reader), reader.labels["id"].tolist()) == ([BOTH[0], WHOLE], ["u", "v"])
    with pytest.raises(iobench.Error, match=r"\{data_root\}.*root="):
        iobench.open("lists/train.json")


def test_fairseq_spans_count_samples_and_those_of_a_zip_are_refused():
    text = "id\taudio\tn_frames\nu\ta.wav:2000:6000\t6000\nv\ta.wav:12000:8000\t8000"
    assert bounds(listed(text, "train.tsv")) == BOTH
    with pytest.raises(iobench.Error, match="bytes in a zip"):
        listed(text.replace("a.wav", "fbank.zip"), "train.tsv")


def test_fairseqs_first_line_is_the_root(tmp_path):
    Path("my clips").mkdir()
    soundfile.write("my clips/a.wav", np.zeros(7), RATE)
    text = f"{tmp_path}/my clips\na.wav\t7"
    assert listed(text, "train.tsv").read("a.wav").shape == (1, 7)
    assert bounds(listed(text, "train.tsv", root=".")) == [WHOLE]
    with pytest.raises(iobench.Error, match=r"not in /gone.*root="):
        listed("/gone\na.wav\t7", "train.tsv")


@pytest.mark.parametrize("name", ["wav.scp", "segments"])
def test_kaldis_segments_cut_its_recordings(name):
    Path("wav.scp").write_text("01 a.wav\n02 stereo.wav\n")
    Path("segments").write_text("u 01 0.5 2\nv 01 3 -1\nw 02 0.5 2 1\n")
    Path("text").write_text("w three\nu one two\nv\n")
    Path("utt2spk").write_text("u ann\nv ann\nw bob\n")
    reader = iobench.open(name)
    assert bounds(reader) == [BOTH[0], (12000, FRAMES), (-2000, -8000)]
    assert reader.labels["text"].tolist() == ["one two", "", "three"]
    assert reader.labels["speaker"].tolist() == ["ann", "ann", "bob"]
    assert reader.read("w").shape == (1, 6000)
    assert bounds(listed("u a.wav\nv b.wav", "other.scp")) == [WHOLE] * 2


@pytest.mark.parametrize(
    ("segments", "cause"),
    [("u r 0.5 2\nv gone 0 1", "such as 'gone'"), ("u r 0.5", "line 1"), ("", "none of")],
)
def test_kaldi_segments_that_do_not_fit_are_refused(segments, cause):
    Path("segments").write_text(segments)
    with pytest.raises(iobench.Error, match=f"{cause}.*segments='none'"):
        listed("r a.wav", "wav.scp")
    assert bounds(iobench.open("wav.scp", segments="none")) == [WHOLE]


def test_two_transcripts_of_one_utterance_are_refused():
    Path("text").write_text("r one\nr two\n")
    with pytest.raises(iobench.Error, match="two different lines for 'r'"):
        listed("r a.wav", "wav.scp")


def source(file, *channels, type="file"):
    return {"type": type, "channels": list(channels), "source": file}


def cut(*sources, channel=0, **more):
    recording = {"id": "r", "sources": list(sources), "sampling_rate": RATE, **more}
    return dict(id="c", start=0.5, duration=1.5, channel=channel, recording=recording, type="MonoCut")


@pytest.mark.parametrize("name", ["cuts.jsonl", "cuts.jsonl.gz"])
def test_lhotse_cuts_choose_their_file_segment_and_channels(name):
    sources = source("a.wav", 0), source("stereo.wav", 1, 2)
    cuts = [cut(*sources, channel=channel) for channel in (0, 1, 2, [1, 2])]
    cuts[0]["supervisions"] = [{"text": "hi", "speaker": "ann"}]
    reader = listed(cuts, name)
    assert bounds(reader) == [BOTH[0], BOTH[0], (-2000, -8000), BOTH[0]]
    assert [reader.info(item).shape[0] for item in range(4)] == [1, 1, 1, 2]
    assert reader.labels["text"].tolist() == ["hi", None, None, None]
    assert bounds(listed([cut(source("stereo.wav", 0, 1))["recording"]], name)) == [WHOLE]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (cut(source("touch ran.wav", 0, type="command")), "'command'"),
        (cut(source("s3://bucket/a.wav", 0, type="url")), "'url'"),
        (cut(source("a.wav", 0), transforms=[{"name": "Speed"}]), "transforms"),
        (cut(source("a.wav", 0), source("b.wav", 1))["recording"], "not neighbours in one file"),
        ({"id": "c", "tracks": [], "type": "MixedCut"}, "MixedCut"),
        ({"id": "c", "features": {}, "type": "MonoCut"}, "no recording"),
        ({"id": "s", "recording_id": "r", "start": 0, "duration": 1}, "supervisions"),
    ],
)
def test_what_lhotse_would_compute_is_refused(entry, cause):
    with pytest.raises(iobench.Error, match=rf"cuts\.jsonl: .*{cause}"):
        listed([entry], "cuts.jsonl")


REPEATS = "path,offset,duration,n\na.wav,1,1,0\na.wav,1,2,1\na.wav,0,6,2\na.wav,0,6,3"


def test_rows_that_differ_get_keys_that_differ():
    assert listed(REPEATS).keys == ["a.wav@1", "a.wav@1#2", "a.wav", "a.wav#2"]
    assert len(iobench.open("list.csv", pattern="*.wav")) == 4
    assert listed([{"path": "a.wav", "box": [0, n]} for n in (1, 0)]).keys == ["a.wav", "a.wav#2"]
    assert listed("path,n\na.wav,1\na.wav,1").keys == ["a.wav", "a.wav"]


@pytest.mark.parametrize("to", ["wav", "flac", "npy", "zarr", "hdf5"])
def test_repeats_survive_a_conversion(to):
    keys = listed(REPEATS).keys
    iobench.convert("list.csv", "out", to=to)
    result = iobench.open("out")
    assert [result.read(key).shape[1] for key in keys] == [4000, 8000, FRAMES, FRAMES]
    assert iobench.verify("list.csv", "out").items == 4


@pytest.mark.parametrize("name", ["a.wav", "segments"])
def test_a_storage_failure_does_not_pass_for_a_missing_file(monkeypatch, name):
    stat = os.stat

    def failing(path, **flags):
        if str(path).endswith(name):
            raise OSError(errno.ESTALE, "Stale file handle", path)
        return stat(path, **flags)

    monkeypatch.setattr(os, "stat", failing)
    with pytest.raises(UnavailableError, match=name):
        listed("r a.wav", "wav.scp")


@pytest.mark.parametrize(
    "names",
    ["t_min,t_max", "t0,t1", "in,out", "stime,etime", "start1,end1", "startpos,endpos", "start,start"],
)
def test_terse_and_repeated_names_are_refused(names):
    assert_asks(f"path,{names}\na.wav,0.5,2\nb.wav,3,5")


@pytest.mark.parametrize(
    "text",
    [
        [{"path": "a.wav", "segment": {"start": 0.5, "end": 2}}],
        [{"path": "a.wav", "segments": [{"sid": "s1", "begin_time": 0.5, "end_time": 2}]}],
        "a.wav 8000 16000",
        "a.wav 1 2.5",
    ],
)
def test_nested_and_bare_times_are_refused(text):
    assert_asks(text)


def signs(reader):
    """The first channel of `stereo.wav` rises, and the second falls."""
    return [np.sign(reader.read(key)[:, -1]).tolist() for key in reader.keys]


@pytest.mark.parametrize(
    ("name", "sides", "chosen"),
    [
        ("channel", "01", None),
        ("Channel_ID", "01", None),
        ("ch", "LR", None),
        ("channel", "AB", None),
        ("side", "01", "channel=side"),
        ("channel", "12", "channel_from_1=channel"),
    ],
)
def test_a_channel_is_applied(name, sides, chosen):
    text = f"path,{name}\nstereo.wav,{sides[0]}\nstereo.wav,{sides[1]}\nstereo.wav,"
    assert signs(listed(text, segments=chosen)) == [[1], [-1], [1, -1]]


def test_a_channel_goes_with_times_and_is_spared_a_file_that_is_split_already():
    reader = listed("path,start,end,channel\nstereo.wav,0.5,2,1\na.wav,3,5,1\nb.wav,0.5,2,0")
    assert bounds(reader) == [(-2000, -8000), BOTH[1], BOTH[0]]
    with pytest.raises(iobench.Error, match="has 1 channels"):
        listed("path,channel\na.wav,0\na.wav,1").read(1)


@pytest.mark.parametrize(
    "rows", ["stereo.wav,1", "stereo.wav,1\nstereo.wav,2", "stereo.wav,agent\nstereo.wav,caller"]
)
def test_a_channel_that_is_not_clear_is_refused(rows):
    with pytest.raises(iobench.Error, match="segments='channel_from_1="):
        listed(f"path,channel\n{rows}").read(0)


def test_a_channel_by_another_name_is_refused_where_it_tells_rows_apart():
    with pytest.raises(iobench.Error, match="segments='channel=mic_channel'"):
        listed("path,mic_channel\nstereo.wav,0\nstereo.wav,1")
    assert len(listed("path,mic_wav,mic_channel\na.wav,stereo.wav,0\na.wav,stereo.wav,1")) == 2


@pytest.mark.parametrize(
    ("names", "chosen", "sign"),
    [
        ("start,end,side", "channel=side", -1),
        ("t0,t1,channel", "start_s=t0,end_s=t1", -1),
        ("start,end,channel", "channel=none", 1),
    ],
)
@pytest.mark.parametrize("to", [None, "wav", "zarr", "tar"])
def test_naming_times_or_a_channel_leaves_the_other_in_force(names, chosen, sign, to):
    reader = listed(f"path,{names}\nstereo.wav,0.5,2,0\nstereo.wav,3,5,1", segments=chosen)
    right = [BOTH[0], (sign * 12000, sign * 20000)]
    if to:
        reader = iobench.open(iobench.convert("list.csv", "out", to=to, segments=chosen).destination)
    assert bounds(reader) == right
    if to == "wav" and sign < 0:
        assert bounds(iobench.open("out/list.csv")) == right


def test_a_broadcaster_is_no_channel():
    assert signs(listed("path,channel\nstereo.wav,News 24")) == [[1, -1]]


@pytest.mark.parametrize(
    "text",
    [
        "path,start_year,end_year\na.wav,1990,1995\na.wav,1991,1999",
        "path,channels,num_channels,t60,ts\nstereo.wav,2,2,0.3,17\nb.wav,1,1,0.5,18",
        "a.wav,1,4\na.wav,2,1",
        "path,start_pitch,tz_offset,time_to_event\na.wav,110,2,4\nb.wav,95,1,7",
        "path,start_time,end_time\na.wav,2024-01-02 10:00,2024-01-02 10:01\nb.wav,,",
        [
            {"path": file, "words": [{"start": 0.5, "end": 1}, {"start": 1, "end": 2}]}
            for file in ("a.wav", "b.wav")
        ],
    ],
)
def test_numbers_that_are_plainly_no_segment_pass_in_silence(text):
    assert bounds(listed(text)) == [WHOLE] * 2


def test_each_column_of_paths_takes_its_own_times():
    text = "src_wav,tgt_wav,src_start,src_end,tgt_start,tgt_end\na.wav,b.wav,0.5,2,3.0,5"
    assert [bounds(listed(text, column=f"{side}_wav"))[0] for side in ("src", "tgt")] == BOTH
    with pytest.raises(iobench.Error, match="'src_start' and 'src_end'"):
        listed("src_wav,tgt_wav,src_start,src_end\na.wav,b.wav,0.5,2", column="tgt_wav")


def test_nemos_times_are_not_those_of_its_context():
    row = {"audio_filepath": "a.wav", "offset": 0.5, "duration": 1.5, "context_audio_filepath": "b.wav"}
    assert bounds(listed([row], column="context_audio_filepath")) == [WHOLE]
    with pytest.raises(iobench.Error, match="'offset' and 'duration'"):
        listed([{**row, "other_filepath": "b.wav"}], column="other_filepath")
    row |= {"context_audio_offset": 3.0, "context_audio_duration": 2.0, "clean_filepath": "b.wav"}
    assert bounds(listed([row], column="context_audio_filepath")) == BOTH[1:]
    assert bounds(listed([row])) == bounds(listed([row], column="clean_filepath")) == BOTH[:1]


def test_a_link_to_lost_segments_is_refused():
    Path("segments").symlink_to("gone")
    with pytest.raises(iobench.Error, match="'segments' beside it is a link that leads nowhere"):
        listed("r a.wav", "wav.scp")
