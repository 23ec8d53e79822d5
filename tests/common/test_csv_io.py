import pytest
from workbooks import write_workbook

from pathal.common.csv_io import format_csv, parse_number, read_table
from pathal.common.errors import PathalError


def parse_csv(directory, text, **options):
    (directory / "t.csv").write_text(text)
    return read_table(directory / "t.csv", ["slide", "x"], **options)


def test_read_table_tracks_line_numbers_across_titles_blanks_and_multiline_cells(tmp_path):
    text = '\ufeffSlide list;;\n\n Slide ;X;Case_ID\n"a\nb";1,5\n;;\n Slide ;X;Case_ID\n007;2;c\n'
    table = parse_csv(tmp_path, text)
    assert table.columns == ["slide", "x", "case id"]
    rows = [(r.line_number, r["slide"], parse_number(r["x"]), r["case id"]) for r in table.rows]
    assert rows == [(4, "a\nb", 1.5, ""), (8, "007", 2, "c")]


def test_format_csv_round_trips_formulas_and_quotes(tmp_path):
    names = ["=1+1", "'=2", 'a,"b"', "-", "'a"]
    text = format_csv(["image", "x"], [[name, 0] for name in names])
    table = parse_csv(tmp_path, text, synonyms={"image": "slide"})
    assert [row["slide"] for row in table.rows] == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Müller", "ÄÖ", "HER2 +AGE- ~{ab~}"])
def test_read_table_decodes_spreadsheet_encodings(tmp_path, encoding, name):
    (tmp_path / "t.txt").write_text(f'"slide"\t"x"\r\n{name}\t1\r\n', encoding)
    assert read_table(tmp_path / "t.txt", ["slide", "x"]).rows[0]["slide"] == name


@pytest.mark.parametrize("name", ["Agnès", "Noël", "Žiga"])
def test_read_table_decodes_short_windows_1252_file(tmp_path, name):
    (tmp_path / "t.csv").write_bytes(f"slide,x,y,class\r\n{name},1,2,tumor\r\n".encode("cp1252"))
    assert read_table(tmp_path / "t.csv", ["slide"]).rows[0]["slide"] == name


def test_read_table_reads_workbook(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", [["Title"], [], ["Slide", "x"], [7, 1.5], ["007"]])
    rows = read_table(path, ["slide", "x"]).rows
    assert [(r.line_number, r["slide"], r["x"]) for r in rows] == [(4, "7", "1.5"), (5, "007", "")]
    path.write_bytes(b"PK")
    with pytest.raises(PathalError, match=r"t\.xlsx"):
        read_table(path, ["slide"])


def test_read_table_rejects_oversized_workbook_before_loading_it(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "t.xlsx", [["slide"], ["a"]], extra_cell="A90000")
    assert [row.line_number for row in read_table(path, ["slide"]).rows] == [2, 90000]
    monkeypatch.setattr("pathal.common.csv_io.CalamineWorkbook", None)
    write_workbook(path, [["slide"], ["a"]], extra_cell="AA370371")  # 27 columns
    with pytest.raises(PathalError, match=r"t\.xlsx: .*cell AA370371.*10,000,000 cells"):
        read_table(path, ["slide"])
    monkeypatch.setattr("pathal.common.csv_io._MAX_EXPANDED_MEGABYTES", 1)
    write_workbook(path, [["slide"], ["a" * 2**20]])
    with pytest.raises(PathalError, match=r"t\.xlsx: expands to more than 1 MB"):
        read_table(path, ["slide"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide,y\n", "no header"),
        ("slide,x\na\0,1", "NUL"),
        ("slide,x,X\n", "two columns"),
        ("slide,x\na,1,5", "line 2"),
        ('slide,x\na,"1\nb,2\nc,3\n', "line 2 has an unclosed quote"),
        ('slide;x\na;"1\nb;2\nc;"3\n', "line 2 has an unclosed quote"),
    ],
)
def test_read_table_raises_on_malformed_file(tmp_path, text, message):
    with pytest.raises(PathalError, match=rf"t\.csv.*{message}"):
        parse_csv(tmp_path, text)
