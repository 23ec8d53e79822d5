from pathal.reports.rendering.latex import lay_out_table
from pathal.reports.rendering.table import Cell, Row, Table


def test_lay_out_table_preserves_heading_row_and_column_of_each_cell():
    rows = [
        Row((f"g{row // 30}", f"r{row}"), [Cell(f"g{row // 30}r{row}c{c}") for c in range(20)])
        for row in range(70)
    ]
    table = Table("t", "", "", [f"c{column}" for column in range(20)], rows, ("group", "row"))
    texts = []
    for tabular in (tabular for tabulars in lay_out_table(table, 122) for tabular in tabulars):
        assert tabular.body[0].is_heading and len(tabular.body) < 42
        for line in tabular.body:
            if line.is_heading:
                [heading] = line.labels
                continue
            for title, cell in zip(tabular.header[0].cells, line.cells, strict=True):
                assert cell.text == heading + line.labels[0] + title.text
                texts.append(cell.text)
    assert sorted(texts) == sorted(cell.text for row in rows for cell in row.cells)
