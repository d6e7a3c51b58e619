"""Trial tables and caption files, as people and spreadsheets save them."""

import csv
import json
from unicodedata import normalize

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataset_scripts.captions import match_captions, match_names, read_captions, read_stimulus_captions
from dataset_scripts.tables import read_table
from dataset_scripts.text_files import read_text
from dataset_scripts.trial_tables import EventFiles, TrialOptions, read_events, read_trials

CLEAN = 'stimulus,session,split,caption\na.jpg,1,train,"A café, closed"\n,1,,\n007,2,test,A dog\n'
EXPECTED = [["a.jpg", "1", "train", "A café, closed", ""], ["", "1", "", "", ""], ["007", "2", "test", "A dog", ""]]
TABLE_VARIANTS = {
    "clean": CLEAN.encode(),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "decomposed accents": normalize("NFD", CLEAN).encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").replace("\t closed", ", closed").encode("utf-16"),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";").replace("; closed", ", closed")).encode(),
    "title and gaps": ("My study,,,\n\n" + CLEAN.replace("007", "\n007") + ",,,\n\n").encode(),
    "typed": 'Split, Session , Stimulus,CAPTION\nTraining, 1.0, a.jpg, "A café, closed"\n'.encode()
    + b",1,n/a\nTEST,2,007 ,A dog,",
}


@pytest.fixture
def write_file(tmp_path):
    def write(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "file"

    return write


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_trial_table_variants_give_equal_rows(variant, write_file):
    assert read_trials(write_file(TABLE_VARIANTS[variant]), 3).to_numpy().tolist() == [
        [*row, "", ""] for row in EXPECTED
    ]


def test_runs_are_read_and_serve_as_sessions_where_there_are_none(write_file):
    def read(content, required=("stimulus",), **options):
        return (
            read_trials(write_file(content), 2, required, TrialOptions(**options))[["session", "run"]]
            .to_numpy()
            .tolist()
        )

    assert read("stimulus,session,Run\na,x,1.0\nb,y,1\n") == [["x", "1"], ["y", "1"]]
    assert read("stimulus,session,run,block\na,x,1,7\nb,x,1,8\n", run_column="Block") == [["x", "7"], ["x", "8"]]
    assert read("stimulus,run\na,1\nb,2\n") == read("run\n1\n2\n", required=["session"]) == [["1", "1"], ["2", "2"]]
    assert read("session\nx\ny\n", required=["session"]) == [["x", ""], ["y", ""]]
    with pytest.raises(ValueError, match="and 'block'"):
        read("stimulus,run\na,1\nb,2\n", run_column="block")


WORDS = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from(',;"\té'), max_size=12)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(WORDS, min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_utf8_text_round_trips(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter=separator).writerows([("stimulus", "caption"), *enumerate(texts)])
    assert read_table(path, ["stimulus", "caption"]).caption.tolist() == [
        normalize("NFC", text.strip()) for text in texts
    ]


def test_trial_count_determines_whether_empty_rows_are_rests(write_file):
    path = write_file("stimulus,session\na,1\n,\n\nb,1\n,\n\n")
    assert read_trials(path, 2).stimulus.tolist() == ["a", "b"]
    assert read_trials(path, 4).stimulus.tolist() == ["a", "", "b", ""]
    assert read_trials(path, 5).stimulus.tolist() == ["a", "", "", "b", ""]
    with pytest.raises(ValueError, match="which of them are rest trials is unclear"):
        read_trials(path, 3)
    assert read_trials(write_file("stimulus\n\na\n\nb\n"), 4).stimulus.tolist() == ["", "a", "", "b"]
    with pytest.raises(ValueError, match="has 1 rows, but the betas have 2"):
        read_trials(write_file("stimulus,session\na,1\n\n"), 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,session\na,1\nb,1\n", "needs a header line that names 'stimulus'"),
        ("stimulus,caption\na,A dog\nb,A cat, asleep\n", "line 3: it has 3 cells"),
        ('stimulus,caption\na,"A dog\nb,A cat\n', "line 2: a quotation mark"),
        ('stimulus,caption\na,"A dog\nb,"A cat\n', "line 2: a quotation mark"),
        ("stimulus,split\na,train\nb,tset\n", "line 3: the split is 'tset'"),
        ("stimulus,split\na,test\nb,\n", "the split is empty on line 3"),
        ("stimulus,session\na,1\nb,\n", "the session is empty on line 3"),
        ("stimulus,split,Split\na,test,train\nb,test,test\n", "more than one column named split"),
        (b"PK\x03\x04\x00\x00\x81\x8d", "is not a text file"),
    ],
)
def test_invalid_table_is_rejected(content, message, write_file):
    with pytest.raises(ValueError, match=message):
        read_trials(write_file(content), 2)


PAIRS = [("a.jpg", "A dog"), ("b.jpg", "A cat, asleep"), ("a.jpg", "A hound")]
CAPTION_FILES = {
    "coco": json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
            "annotations": [{"image_id": 1 + (key == "b.jpg"), "caption": f" {text}\n"} for key, text in PAIRS],
        }
    ),
    "mapping": json.dumps({"a.jpg": ["A dog", "", "A hound"], "b.jpg": "A cat, asleep"}, indent=2),
    "list": json.dumps([{"file_name": key, "text": text} for key, text in PAIRS]),
    "lines": "\n\n".join(json.dumps({"Stimulus": key, "description": text}) for key, text in PAIRS),
    "long table": "image;caption\n" + "\n".join(";".join(pair) for pair in PAIRS),
    "wide table": 'stimulus,caption 1,caption 2\na.jpg,A dog,A hound\nb.jpg,"A cat, asleep",\n',
}


@pytest.mark.parametrize("variant", CAPTION_FILES)
def test_caption_file_formats_give_equal_captions(variant, write_file):
    assert read_captions(write_file(CAPTION_FILES[variant])) == {
        "a.jpg": ["A dog", "A hound"],
        "b.jpg": ["A cat, asleep"],
    }


def test_keys_match_by_name_stem_and_coco_id():
    keys = ["A.JPEG", "photos\\b.png", "139", "COCO_val2014_000000000632.jpg", "dogs/1.jpg", "cats/1.jpg", "owls/2.jpg"]
    stimuli = ["a", "b.png", "000000000139.jpg", "000000000632.jpg", "x/dogs/1.jpg", "cats/1", "bats/2.jpg"]
    assert match_names(keys, stimuli) == dict(zip(stimuli[:-1], keys))
    with pytest.raises(ValueError, match="unclear how the stimuli 1.jpg pair with dogs/1.jpg, cats/1.jpg"):
        match_names(keys, ["1.jpg"])


def test_integer_stimulus_is_not_matched_as_a_coco_id():
    captions = {"000000000139.jpg": ["A room"]}
    assert match_captions(captions, ["139", "7"]) == {}
    assert match_captions(captions, ["139", "7"], coco_ids={"139": 5, "7": 139}) == {"7": ["A room"]}


def test_image_id_column_holds_coco_ids(write_file):
    path = write_file("image_id,caption\n139,A room\n7,A bear\n")
    assert match_captions(read_captions(path), ["139", "7"], {"139": 7, "7": 8}) == {"139": ["A bear"]}
    assert read_stimulus_captions(path, ["7.jpg", "139.jpg"]) == {"7.jpg": ["A bear"], "139.jpg": ["A room"]}
    with pytest.raises(ValueError, match="but the stimuli are 7, 8"):
        read_stimulus_captions(path, ["7", "8"])


def test_image_ids_may_start_at_zero(write_file):
    path = write_file("image_id,caption\n0,A room\n1,A bear\n")
    assert read_stimulus_captions(path, ["0", "1"]) == {"0": ["A room"], "1": ["A bear"]}
    assert read_stimulus_captions(path, ["0.jpg", "1.jpg"]) == {"0.jpg": ["A room"], "1.jpg": ["A bear"]}


@pytest.mark.parametrize("onset", ["inf", "n/a", ""])
def test_non_numeric_onset_is_rejected(onset, write_file):
    with pytest.raises(ValueError, match="line 3: the onset is"):
        read_events(EventFiles([write_file(f"onset,stimulus\n0,a\n{onset},b\n")]), 2)


def test_where_matches_integers_formatted_as_floats(write_file):
    path = write_file("onset,stimulus,kind\n0,a,1.0\n1,b,n/a\n2,c,1.5\n3,d,1\n")
    for value in ("1", "1.0"):
        assert read_events(EventFiles([path]), 2, TrialOptions(where={"kind": [value]})).stimulus.tolist() == ["a", "d"]
    with pytest.raises(ValueError, match="list 0 events that meet `where`"):
        read_events(EventFiles([path]), 2, TrialOptions(where={"kind": ["7"]}))


def test_quoted_line_breaks_and_repeated_headers(write_file):
    table = read_table(write_file('stimulus,caption\na,"A ""big""\ndog"\nstimulus,caption\nb,A cat'), ["stimulus"])
    assert table.caption.to_dict() == {2: 'A "big"\ndog', 5: "A cat"}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["A café", "Müller’s “dog” – naïve", "À côté, créée", "¿Qué? Größe 5°, 3 m², maçã"])
def test_windows_1252_is_decoded_with_any_line_ending(text, ending, write_file):
    assert read_text(write_file(f"name{ending}{text}{ending}".encode("cp1252"))) == f"name\n{text}\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("犬", "shift_jis"), ("犬が走る", "shift_jis"), ("一只狗在跑", "gbk"), ("강아지", "cp949"),
        ("собака", "cp1251"), ("żółw śpi", "cp1250"), ("café", "mac_roman"), ("cafÃ© été", "cp1252"),
    ],
)  # fmt: skip
def test_other_encodings_are_rejected(text, encoding, write_file):
    with pytest.raises(ValueError, match="line 2: the encoding is not UTF-8"):
        read_text(write_file(f"name\n{text}\n".encode(encoding)))
