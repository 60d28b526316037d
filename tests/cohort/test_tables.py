import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adstage.cohort import tables
from adstage.cohort.classes import order_classes
from adstage.cohort.cohort import find_scans, load_cohort
from adstage.errors import InputError

CLEAN = "subject,image,label,age,date\n007,é 1.nii,CN,71.5,2020-03-25\n07,b.nii,AD,80,2021-11-02\n"
SAVED = {
    "semicolons": CLEAN.replace(",", ";").replace("71.5", "71,5").encode(),
    "tabs, UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "letter case": CLEAN.replace("subject,image", " Subject ,IMAGE").encode(),
    "title and blank rows": ("Study export, 2024\n\n" + CLEAN.replace("\n07", "\n,,,,\n\n07")).encode(),
    "day first": CLEAN.replace("2020-03-25", "25/03/2020").replace("2021-11-02", "02/11/2021").encode(),
    "month first": CLEAN.replace("2020-03-25", "3/25/2020").replace("2021-11-02", "11/2/2021").encode(),
    "month names": CLEAN.replace("2020-03-25", "25 Mar 2020").replace("2021-11-02", "44502").encode(),
}


@pytest.fixture
def read(tmp_path):
    for name in ("é 1.nii", "b.nii", "c.nii"):
        (tmp_path / name).touch()

    def facts(content, name="c.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        scans = load_cohort(tmp_path / name, **options).scans
        return [(s.subject, s.images[0].name, s.label, s.numbers, s.cells["date"]) for s in scans]

    return facts


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, way):
    assert read(SAVED[way]) == read(CLEAN)
    assert read(CLEAN)[0] == ("007", "é 1.nii", "CN", {"age": 71.5}, "2020-03-25")


def test_a_workbook_reads_like_the_csv(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in CLEAN.splitlines():
        sheet.append(row.split(","))
    sheet["A2"], sheet["A2"].number_format, sheet["D2"] = 7, "000", 71.5
    book.save(tmp_path / "c.xlsx")
    assert read(None, "c.xlsx") == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("71.5", "171"), "row 2: age is 171, but age runs from 0 to 120"),
        (CLEAN.replace("80", "old"), "row 3: age is 'old', not a number"),
        (CLEAN.replace("71.5", "71,5"), "row 2: it has more cells"),
        (CLEAN.replace("2020-03-25", "01/02/2020"), "row 2: date 01/02/2020 may be day or month first"),
        (CLEAN.replace("b.nii", "gone.nii"), r"row 3: .*gone.nii does not exist"),
        (CLEAN.replace("b.nii", "é 1.nii"), r"already in row 2 \(007 and 07\)"),
        (CLEAN.replace("\n07,", "\n,"), "row 3: subject is empty"),
        (CLEAN.replace("label", "stage"), "has no column 'label'"),
        (CLEAN.replace("date", "Age"), "two columns named 'age'"),
        ("subject,image,label,split\nann,b.nii,CN,train\nANN,c.nii,CN,test\n", r"(?i)ann \(test and train\)"),
        ("", "no header row"),
    ],
)
def test_a_fault_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="over the limit of 1 rows"):
        read(CLEAN)


def test_the_first_visit_is_chosen_by_time_not_by_row(read):
    table = "subject,image,label,visit\na,b.nii,AD,m12\na,c.nii,MCI,m6\na,é 1.nii,CN,bl\n"
    assert [row[2] for row in read(table)] == ["CN"]
    assert [row[2] for row in read(table, visits="all")] == ["CN", "MCI", "AD"]


def test_a_data_list_gives_split_and_class_names(read, tmp_path):
    items = '"training": [{"subject": "a", "image": "b.nii", "label": 0}], "test": [{"subject": "b", "image": "c.nii", "label": 1}]'
    read('{"labels": {"0": "CN", "1": "AD"}, ' + items + "}", "c.json")
    assert [(s.label, s.split) for s in load_cohort(tmp_path / "c.json").scans] == [("CN", "train"), ("AD", "test")]


def test_scans_with_one_stem_get_distinct_names(tmp_path):
    for name in ("a/t1.nii", "b/t1.nii.gz", "b/own.hdr", "b/own.img", "b/._t1.nii"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [scan.name for scan in find_scans(tmp_path).scans] == ["a_t1", "own", "b_t1"]


def test_usual_class_names_order_themselves():
    stages = ["NonDemented", "VeryMildDemented", "MildDemented", "ModerateDemented"]
    assert order_classes(sorted(stages)) == stages
    assert order_classes(["AD", "LMCI", "CN", "EMCI"]) == ["CN", "EMCI", "LMCI", "AD"]


@pytest.mark.parametrize("stray", [[2], [2, 6], [7]])
def test_a_quote_that_is_never_closed_is_refused_by_row(tmp_path, stray):
    rows = [f"p{n},{n}.nii,CN,{chr(34) * (n in stray)}fine" for n in range(2, 10)]
    (tmp_path / "c.csv").write_text("\n".join(["subject,image,label,note", *rows]))
    with pytest.raises(InputError, match=f"row {stray[0]}: a quote"):
        load_cohort(tmp_path / "c.csv")


def test_a_note_of_several_lines_is_no_stray_quote(read):
    assert len(read('subject,image,label,note\na,b.nii,CN,"seen twice,\nthen moved"\nb,c.nii,AD,\n')) == 2


@pytest.mark.parametrize(
    ("label", "encoding"), [("尽郊甲碧", "utf-8"), ("轻度认知障碍", "gbk"), ("正常", "gbk"), ("saudável", "cp1252")]
)
def test_a_short_table_keeps_its_letters(read, label, encoding):
    assert read(f"subject,image,label\na,b.nii,{label}\n".encode(encoding))[0][2] == label


@given(st.text(st.characters(categories=["Lo"]), min_size=1, max_size=5))
def test_valid_utf_8_is_read_as_utf_8(tmp_path_factory, text):
    (path := tmp_path_factory.mktemp("text") / "c.csv").write_bytes(f"subject,label\na,{text}\n".encode())
    assert tables.read_table(path, ["subject"]).cells["label"].item() == text


def test_a_number_is_one_class_however_it_is_written(read):
    found = read("subject;image;label\na;b.nii;1\nb;c.nii;1.0\nc;é 1.nii;0,50\n")
    assert [row[2] for row in found] == ["1", "1", "0.5"]
