"""CSV and TSV files as people save them."""

import csv
import io

import numpy as np
import pytest

import feedline as fl
from direct import make, reader_of, values_of, warnings_of
from feedline_server.system.refusing import collecting
from support import shared

CLEAN = "name,kg,count\n007,1.5,3\nåsa,1234.25,-4\n010,2.0,5\n"
EXPECTED = {"name": ["007", "åsa", "010"], "kg": [1.5, 1234.25, 2.0], "count": [3, -4, 5]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def sheet(tmp_path):
    def of(text, name="a.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return fl.sources.Table(tmp_path / name, **options)

    return of


def quoted(text):
    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(csv.reader(io.StringIO(text)))
    return out.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\r\n"),
        CLEAN.replace("\n", "\n\n,,\n \n"),
        CLEAN.replace("3\n", "3,\n").rstrip(),
        CLEAN.replace("-", "\N{MINUS SIGN}"),
        quoted(CLEAN),
        quoted(CLEAN.replace("1234.25", '"1,234.25"')),
        GERMAN.replace("1234,25", "1.234,25"),
        GERMAN.replace(";", "\t"),
        CLEAN.replace(",", " , "),
        "# made by us, v2\n# of: a, b\n\n" + CLEAN,
        "\ufeff" + GERMAN,
        "sep=;\n" + GERMAN,
        "Weights\n" + CLEAN,
        "Weights,,\n,,\n" + CLEAN,
        "Weights, in May\n" + GERMAN,
        "Exported,1 May,by us\n\n" + CLEAN,
    ],
)
def test_each_way_of_saving_gives_the_clean_files_result(sheet, text):
    assert values_of(source := sheet(text)) == EXPECTED
    assert not warnings_of(source)
    assert (
        reader_of(source).info.fingerprint == reader_of(sheet(CLEAN, "clean.csv")).info.fingerprint
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}),
        ("x;y\n1,500;a\n", {"x": [1.5], "y": ["a"]}),
        ("x;y\n1.500;2,5\n", {"x": [1500], "y": [2.5]}),
        ("x,y\n1.500,TRUE\n+2,false\n", {"x": [1.5, 2], "y": [True, False]}),
        ('x,y\n"3,7",0.5\n', {"x": ["3,7"], "y": [0.5]}),
        ("x,y\n9007199254740993,NA\n1,no\n", {"x": [2**53 + 1, 1], "y": ["NA", "no"]}),
        (f"x\n{'9' * 30}\n", {"x": ["9" * 30]}),
        (",x\n0,a\n1,\n", {"column 1": [0, 1], "x": ["a", ""]}),
        ('x,y\n"a\n""b""",1\n', {"x": ['a\n"b"'], "y": [1]}),
        ('x\ty\n"So\t1\nit is"\t2\n', {"x": ['"So', 'it is"'], "y": [1, 2]}),
        ("x\nwell, then\nno\nyes\n", None),
        ("x,y\n2024-05-01,1e3\n", {"x": ["2024-05-01"], "y": [1000.0]}),
    ],
)
def test_cells_keep_their_meaning(sheet, text, expected):
    assert values_of(sheet(text)) == (expected or {"x": ["well, then", "no", "yes"]})


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ('x,y\n"1,234",a\n', "line 2: '1,234' .* decimals or thousands", {"decimal": "."}, 1234),
        ("x;y\n1.234;a\n", "decimals or thousands", {"decimal": "."}, 1.234),
        ("x;y,z\n1;2,3\n", "separated by ',' or by ';'", {"delimiter": ";"}, 1),
    ],
)
def test_what_is_ambiguous_names_its_cause_and_its_remedy(sheet, text, message, options, expected):
    with pytest.raises(fl.DataError, match=message):
        reader_of(sheet(text))
    assert values_of(sheet(text, **options))["x"] == [expected]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN + "a,1,2,3\nb,1,2\n", "line 5: it has 4 cells, and the header on line 1 has 3"),
        (CLEAN + '"a,1,2\nb,1,2\n', "line 5: a cell begins with a quote"),
        (CLEAN.encode("latin-1"), "line 3: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        ("x,x\n1,2\n", "two columns named 'x'"),
        ("x,y\n", "holds no samples"),
        ("\n\n", "is empty"),
        (b"PK\3\4 and so on", "workbook"),
    ],
)
def test_a_malformed_file_is_refused_with_its_place(sheet, data, message):
    with pytest.raises(fl.DataError, match=message):
        reader_of(sheet(data))


SKIP, KEEP, COMMA = {"extra_rows": "skip"}, {"extra_rows": "keep"}, {"decimal": ","}
XY = {"header": ["x", "y"]}
SPOKEN = ['"Stop she said.', "Nobody did.", 'It went on."']
TRANSCRIPTS = "".join(f"c{n},{text}\n" for n, text in enumerate(SPOKEN))


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("a.jpg,1\nb.jpg,2\n", "line 1: 'a.jpg' looks like data", XY, [1, 2]),
        ("c0|Yes\nc1|No\n", "'c0' looks like data", XY, ["Yes", "No"]),
        ("hi,ok\nbye,bad\nho,ok\n", "'ok' looks like data", XY, ["ok", "bad", "ok"]),
        ("7,y\n1,a\n", "'7' looks like data", {"skip_rows": 0}, ["a"]),
        ("Reviews, 2024\nx,y\ngood,yes\n", "'2024' looks like data", {"skip_rows": 1}, ["yes"]),
        ("Some,plants\nx,y\na.jpg,b\n", "or line 2 may be", {"skip_rows": 1}, ["b"]),
        ("y\na;b\nc;d\n", "line 2: it may be the header", {"skip_rows": 0}, ["a;b", "c;d"]),
        ("x,y\na,1\nb,2\nTotal,3\n", "line 4: it may be totals", SKIP, [1, 2]),
        ("x,y\na,1\nb,2\nTotal,3\n", "line 4: it may be totals", KEEP, [1, 2, 3]),
        ("x,y\na,4\nb,2\nc,3\n,9\n", "line 5: it may be totals", SKIP, [4, 2, 3]),
        ("x,y\n7,1\nSubtotal,1\n8,2\nTOTAL,3\n", "line 3: it may be totals", SKIP, [1, 2]),
        ("x,y\na,b\n,\nSource: Kew,\n", "line 4: it may be a note", SKIP, ["b"]),
        ("x,y\na,1\n\ufeffx,y\nb,2\n", "line 3: it repeats the header", SKIP, [1, 2]),
        ("x,y\na\nb,2\n", "line 2: it has fewer cells", {"fill_null": {"y": 0}}, [0, 2]),
        ('x,y\na,"1,2"\nb,3\n', "line 2: '1,2' in the column 'y' may be one", COMMA, [1.2, 3]),
        ("x\ty\na\t5\nb\t3,7\n", "line 3: '3,7'", COMMA, [5, 3.7]),
        ("y;labels\n1;3,7\n", "'3,7' in the column 'labels'", COMMA, [1]),
        ("x\ty\na\t10,120,200\n", "'10,120,200'", {"decimal": "."}, [10120200]),
        ("x,y\na,5\nb,10 200\n", "'10 200'", {"decimal": "."}, [5, 10200]),
        ("x,y\n1,a\n2,b\nl2,c\n", "line 4: 'l2' is not a", {"columns": ["y"]}, list("abc")),
        ("x,y\n" + TRANSCRIPTS, "line 2: it is a whole row", {"quoting": False}, SPOKEN),
        ('x,y\na,"So" it is\n', "line 2: a cell begins", {"quoting": False}, ['"So" it is']),
    ],
)
def test_what_may_be_misread_is_refused_until_it_is_settled(
    sheet, text, message, options, expected
):
    with pytest.raises(fl.DataError, match=f"{message}.* {min(options)}="):
        reader_of(sheet(text))
    assert values_of(source := sheet(text, **options))["y"] == expected
    assert not warnings_of(source)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("country,2019,2020\nFR,1.5,2\nDE,3,4\n", 2),
        ("id,0,1\n5,1,2\n", 1),
        ("# x,y\n1,2\n", 1),
        ("word,count\nthe,90\ntotal,5\n", 2),
        ("id,word\n1,the\n2,a\n3,total\n", 3),
        ("x,y\na,b\nc,\n", 2),
        ('x,y\n"1,200",0.5\n3,1.5\n', 2),
        ("zip,y\n10115,a\n01067,b\n20095,c\n", 3),
        ("image,y\na red car,1\n", 1),
        ('x\ty\n"a\nb"\t1\n', 1),
    ],
)
def test_near_misses_are_read(sheet, text, rows):
    assert {len(each) for each in values_of(sheet(text)).values()} == {rows}


@pytest.mark.parametrize("delimiter", "|\t")
@pytest.mark.parametrize("texts", [SPOKEN, ['"Hi"', 'A 3" screw'], ['"So" he said', '"Go']])
def test_quotation_marks_between_bars_or_tabs_are_text(sheet, delimiter, texts):
    rows = "".join(f"{text}{delimiter}{text}\n" for text in texts)
    assert values_of(sheet(rows, **XY)) == {"x": texts, "y": texts}
    assert values_of(sheet(f"x{delimiter}y\n{rows}"))["y"] == texts


def test_the_reported_files():
    def table(name, **options):
        return fl.sources.Table(shared(f"cases/{name}"), **options)

    assert values_of(table("open_quotes/metadata.csv", **XY))["y"][::3] == [
        '"Stop, she said.',
        'A 3" screw.',
    ]
    for name in ("open_quotes", "no_header", "totals", "label_lists"):
        with pytest.raises(fl.DataError):
            reader_of(table(name))
    lists = table("label_lists").declare({"labels": "text"})
    assert values_of(lists)["labels"] == ["3,7", "5", "1,12"]


def test_a_refusal_outlasts_the_index_and_check_gets_them_all(sheet):
    source = sheet("x,y\n" + 'a,"3,7"\n' * 10_000 + "b\n")
    for _ in range(2):
        with pytest.raises(fl.DataError, match="fewer cells"):
            reader_of(source)
    with collecting() as refusals:
        reader_of(source)
    assert len(refusals) == 2


def test_paths_under_a_kinds_name_must_be_declared_even_after_a_split(sheet):
    source = sheet("image,y\na.jpg,0\nb.jpg,0\n")
    with pytest.raises(fl.SpecError, match='`declare` it as "image"'):
        make(source)
    part = source.split([0.5, 0.5], by="y")[0].declare({"image": "text"})
    assert len(values_of(part)["image"]) == 1


def test_a_file_with_no_header_and_one_in_other_letters(sheet):
    assert values_of(sheet("a;1\nb;2\n", header=["x", "y"])) == {"x": ["a", "b"], "y": [1, 2]}
    source = sheet("Name ,LABEL\n1,b\n2,a\n", columns=["label"]).declare({"label": "class"})
    assert values_of(source) == {"label": [1, 0]}


def test_a_null_is_a_bad_sample_with_its_line_unless_it_is_filled(sheet):
    text = 'title\nx,y,z\n1,"a\nb",\n\nNA,,\n'
    source = sheet(text, columns=["x", "y"])
    assert (make(source)[1], reader_of(source).name(1)[-6:]) == (
        {
            1: "its x is null, or holds a null, which fill_null= could replace, or columns= "
            "leave out"
        },
        "line 6",
    )
    filled = values_of(sheet(text, fill_null={"x": 0.5, "y": "?", "z": np.int64(3)}))
    assert filled == {"x": [1, 0.5], "y": ["a\nb", "?"], "z": [3, 3]}
    for fill, message in [({"x": "none"}, "'none' for 'x'"), ({"w": 0}, "names 'w'")]:
        with pytest.raises(fl.SpecError, match=message):
            reader_of(sheet(text, fill_null=fill))


def test_files_whose_cells_suggest_other_types_make_one_table(sheet, tmp_path):
    sheet("x,y,z\n1,7,\n", "1.csv"), sheet("y;z;x\n007;2;0,5\n", "2.csv")
    source = fl.sources.Table(tmp_path / "*.csv", fill_null={"z": 0})
    assert values_of(source) == {"x": [1, 0.5], "y": ["7", "007"], "z": [0, 2]}


def test_a_class_that_is_named_by_a_number_is_not_taken_for_its_place(sheet):
    source = sheet("y\n1\n2\n").declare(classes={"y": ["1", "2", "x"]})
    assert values_of(source) == {"y": [0, 1]}


@pytest.mark.parametrize("end", ["\n", "\r\r\n"])
def test_a_row_with_a_null_is_not_taken_for_the_header(sheet, end):
    rows = ["name,score", "", "ann,NA", "bob,3", "", "dee,NA", "ed,1", "flo,2"]
    source = sheet(end.join(rows), fill_null={"score": 0})
    assert values_of(source)["score"] == [0, 3, 0, 1, 2]


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("a.csv", ["Hello, world", "foo, x", "bar, baz"], {}),
        ("a.csv", ["one", "two", "Yes, please", "No, thanks", "Well, ok"], {}),
        ("a.tsv", ["x,y", "x,z", "x,q"], {}),
        ("a.csv", ["x;y", "x;z", "x;q"], {"columns": ["text"]}),
    ],
)
def test_one_column_of_text_is_not_split(sheet, name, rows, options):
    assert values_of(sheet("\n".join(["text", *rows]), name, **options)) == {"text": rows}


@pytest.mark.parametrize(
    "title", ["Flowers, 2024\n\n", "Author:,Bob\nDate:,2024-01-01\n\n", "# by x, v2\n# of: a, b\n"]
)
def test_notes_as_wide_as_the_table_are_left_out(sheet, title):
    text, expected = title + "path,label\na.jpg,rose\nb.jpg,daisy\n", ["rose", "daisy"]
    assert values_of(sheet(text))["label"] == expected
    named = sheet(text.replace(".jpg", ""), columns=["path", "label"])
    assert (values_of(named)["label"], warnings_of(named)) == (expected, "")


def test_a_quoted_empty_cell_in_one_column_is_a_null(sheet):
    assert values_of(sheet('x\n1\n""\n\n3\n', fill_null={"x": 0})) == {"x": [1, 0, 3]}


def test_decimal_commas_in_quotes_need_no_warning_once_stated(sheet):
    source = sheet('x,y\n"1,5",a\n', decimal=",")
    assert (values_of(source)["x"], warnings_of(source)) == ([1.5], "")


@pytest.mark.parametrize(("other", "expected"), [("2", [2, 0]), ("b", ["b", "NA"])])
def test_a_file_of_only_nulls_takes_the_others_type(sheet, tmp_path, other, expected):
    sheet(f"x,y\n{other},1\n", "1.csv"), sheet("x,y\nNA,1\n", "2.csv")
    source = fl.sources.Table(tmp_path, fill_null={"x": type(expected[0])(0)})
    assert values_of(source)["x"] == expected
