"""Writes minimal Excel workbooks."""

from html import escape
from zipfile import ZipFile

_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN = f"{_SCHEMAS}/spreadsheetml/2006/main"
_TYPES = f"{_SCHEMAS}/officeDocument/2006/relationships"


def write_workbook(path, rows, extra_cell=None):
    """Write `rows` of strings and numbers to the only sheet of the .xlsx file `path`.

    `extra_cell`, such as "Z900", is the reference of one more cell, which holds a zero.
    """

    def format_cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    def format_relationship(part_type, target):
        return (
            f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">'
            f'<Relationship Id="r1" Type="{_TYPES}/{part_type}" Target="{target}"/></Relationships>'
        )

    data = "".join(
        f'<row r="{number}">{"".join(map(format_cell, row))}</row>'
        for number, row in enumerate(rows, 1)
    )
    dimension = ""
    if extra_cell:
        dimension = f'<dimension ref="A1:{extra_cell}"/>'
        data += f'<row><c r="{extra_cell}"><v>0</v></c></row>'
    parts = {
        "_rels/.rels": format_relationship("officeDocument", "xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": format_relationship("worksheet", "worksheets/sheet1.xml"),
        "xl/workbook.xml": f'<workbook xmlns="{_MAIN}" xmlns:r="{_TYPES}"><sheets>'
        '<sheet name="Sheet1" sheetId="1" r:id="r1"/></sheets></workbook>',
        "xl/worksheets/sheet1.xml": f'<worksheet xmlns="{_MAIN}">{dimension}'
        f"<sheetData>{data}</sheetData></worksheet>",
    }
    with ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path
