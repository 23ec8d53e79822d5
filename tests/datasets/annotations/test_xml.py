import numpy as np
import pytest
from files import LABEL_MAP, create_square_ring


def format_asap_annotation(group, ring):
    coordinates = "".join(
        f'<Coordinate Order="{index}" X="{x},0" Y="{y},0"/>'
        for index, (x, y) in enumerate(ring[:4])
    )
    return f'<Annotation Name="x" Type="Polygon" PartOfGroup="{group}"><Coordinates>{coordinates}</Coordinates></Annotation>'


def format_region(ring, attributes="", vertex_tag="Vertex"):
    vertices = "".join(f'<{vertex_tag} X="{x}" Y="{y}"/>' for x, y in ring)
    return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"


def format_aperio_xml(*regions, layer="", description=""):
    attributes = f'<Attributes><Attribute Name="Description" Value="{description}"/></Attributes>'
    return f'<Annotations><Annotation Name="{layer}">{attributes}<Regions>{"".join(regions)}</Regions></Annotation></Annotations>'


def test_parse_xml_reads_asap_groups_decimal_commas_and_exclusions(read_label_text):
    body = format_asap_annotation("Exclusion", create_square_ring(50, 0, 200))
    body += format_asap_annotation("Tumor", create_square_ring(0, 0, 100))
    xml = f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"
    label_ids, areas, _ = read_label_text("a.xml", xml, LABEL_MAP | {"erase": ["Exclusion"]})
    assert areas[1] == (label_ids == 1).sum() == 5000


def test_parse_xml_reads_aperio_class_from_layer_attribute_or_text(read_label_text):
    ring = create_square_ring(0, 0, 10)
    for xml in (
        format_aperio_xml(format_region(ring), layer="Tumor"),
        format_aperio_xml(format_region(ring), description="Tumor"),
        format_aperio_xml(format_region(ring, 'Text="Tumor"'), layer="Stroma"),
    ):
        assert read_label_text("a.xml", xml)[1] == {1: 100}


def test_parse_xml_reads_aperio_rectangles_ellipses_and_negative_regions(read_label_text):
    rectangle = format_region(create_square_ring(0, 0, 100)[:4], 'Type="1"')
    hole = format_region(create_square_ring(10, 10, 20), 'NegativeROA="1"')
    _, areas, _ = read_label_text("a.xml", format_aperio_xml(rectangle, hole, layer="Tumor"))
    assert areas == {1: 9600}
    ellipse = format_region([(100, 100), (300, 200)], 'Type="2"')
    label_ids, _, _ = read_label_text("a.xml", format_aperio_xml(ellipse, layer="Tumor"))
    assert (label_ids == 1).sum() == pytest.approx(np.pi * 100 * 50, rel=0.002)


def test_parse_xml_reads_halo_polygons_rectangles_and_holes_but_not_rulers(read_label_text):
    regions = [
        (create_square_ring(0, 0, 50), 'Type="Polygon" NegativeROA="0"'),
        (create_square_ring(5, 5, 10), 'Type="Polygon" NegativeROA="1"'),
        ([(100, 100), (120, 110)], 'Type="Rectangle" NegativeROA="0"'),
        ([(0, 0), (99, 99)], 'Type="Ruler" NegativeROA="0"'),
    ]
    body = "".join(format_region(*region, vertex_tag="V") for region in regions)
    xml = f'<Annotations><Annotation Name="Tumor"><Regions>{body}</Regions></Annotation></Annotations>'
    for name in ("a.annotations", "a.xml"):
        assert read_label_text(name, xml)[1] == {1: 2600}
