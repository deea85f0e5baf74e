from pathlib import Path

import numpy as np
import pytest

from fixtures.samples import encoded, picture
from moonlet import RequestError
from moonlet.inputs.media.pdf import render_page

FIELD = b"/Annots[<</Subtype/Widget/FT/Tx/T(name)/V(Filled in)/DA(/Helv 40 Tf)/Rect[10 10 290 90]>>]"


def document(content=b"", page=b"", stream=b""):
    """One page of 300 by 200 points. `stream` is object 5. PDFium rebuilds the table of objects that this lacks."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[]/NeedAppearances true>>>>",
        b"<</Type/Pages/Count 1/Kids[3 0 R]>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 200]/Contents 4 0 R%s>>" % page,
        *(b"<</Length %d>>stream\n%s\nendstream" % (len(each), each) for each in (content, stream)),
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF"


def written(font, codes, stream=b"", mode=0):
    content = b"BT /F 30 Tf %d Tr 10 100 Td <%s> Tj ET" % (mode, codes.hex().encode())
    return document(content, b"/Resources<</Font<</F <</Type/Font%s>>>>>>" % font, stream)


def cid_font(encoding, collection):
    system = b"/CIDSystemInfo<</Registry(Adobe)/Ordering(%s)/Supplement 2>>" % collection
    glyphs = b"<</Type/Font/Subtype/CIDFontType0/BaseFont/Absent%s/FontDescriptor<</Flags 6>>>>" % system
    return b"/Subtype/Type0/BaseFont/Absent/Encoding/%s/DescendantFonts[%s]" % (encoding, glyphs)


def has_ink(data):
    return (np.asarray(render_page(data, 0)) < 128).any()


def test_a_page_is_drawn_in_colour_and_turned():
    page = render_page(document(b"1 0 0 rg 0 0 150 200 re f", b"/Rotate 90"), 0)
    assert page.size == (1046, 1568)
    assert (page.getpixel((500, 100)), page.getpixel((500, 1400))) == ((255, 0, 0), (255, 255, 255))


def test_a_scan_keeps_its_colours():
    scan = picture(600, 800)
    assert np.abs(np.asarray(render_page(encoded(scan, "PDF"), 0).resize(scan.size), int) - scan).mean() < 3


def test_the_fields_of_a_form_are_drawn():
    assert has_ink(document(page=FIELD)) and not has_ink(document())


# Code 1 is a letter of a script for which PDFium looks for no font.
JAVANESE = b"begincmap 1 beginbfchar <0001> <a984> endbfchar endcmap"
UNDRAWABLE = cid_font(b"Identity-H/ToUnicode 5 0 R", b"Identity")


@pytest.mark.parametrize("length", [1, 3])
def test_text_that_no_font_can_draw_is_refused_with_the_cause(length):
    with pytest.raises(RequestError, match=r"page 1 .* 'Absent' without embedding it.* '\ua984'"):
        render_page(written(UNDRAWABLE, b"\0\1" * length, JAVANESE), 0)


def test_so_is_such_text_in_an_annotation():
    text = b"BT /F 30 Tf 10 100 Td <0001> Tj ET"
    form = b"/Subtype/Form/BBox[0 0 300 200]/Resources<</Font<</F <</Type/Font%s>>>>>>" % UNDRAWABLE
    appearance = b"6 0 obj\n<<%s/Length %d>>stream\n%s\nendstream\nendobj\n" % (form, len(text), text)
    annotated = document(page=b"/Annots[<</Subtype/FreeText/Rect[0 0 300 200]/F 4/AP<</N 6 0 R>>>>]", stream=JAVANESE)
    with pytest.raises(RequestError, match="without embedding it"):
        render_page(annotated.replace(b"trailer", appearance + b"trailer"), 0)


def test_a_page_of_glyph_numbers_in_an_absent_font_is_refused():
    with pytest.raises(RequestError, match="without embedding it"):
        render_page(written(cid_font(b"Identity-H", b"Identity"), b"\0d\0e"), 0)


def test_a_lone_space_needs_no_glyph():
    assert not has_ink(written(b"/Subtype/TrueType/BaseFont/Arial", b" "))


def test_the_invisible_text_over_a_scan_needs_no_font():
    assert not has_ink(written(UNDRAWABLE, b"\0\1", JAVANESE, mode=3))


@pytest.mark.parametrize(
    ("font", "codes"),
    [
        (b"/Subtype/Type1/BaseFont/Helvetica", b"Hello, world"),
        (b"/Subtype/Type1/BaseFont/Symbol", b"abDW"),
        (b"/Subtype/TrueType/BaseFont/Calibri/Encoding/WinAnsiEncoding", "Café ½ €".encode("cp1252")),
        (b"/Subtype/TrueType/BaseFont/Wingdings", b"l\xfc\xa7"),
    ],
)
def test_common_fonts_need_not_be_embedded(font, codes):
    assert has_ink(written(font, codes))


@pytest.mark.parametrize(
    ("encoding", "collection", "text"),
    [(b"UniGB-UCS2-H", b"GB1", "发票"), (b"UniJIS-UCS2-H", b"Japan1", "日本の"), (b"UniKS-UCS2-H", b"Korea1", "한국")],
)
def test_east_asian_text_is_drawn_with_an_installed_font_or_refused(encoding, collection, text):
    try:
        assert has_ink(written(cid_font(encoding, collection), text.encode("utf-16-be")))
    except RequestError as error:
        assert "fonts-wqy-zenhei" in str(error)
        assert not any(Path("/usr/share/fonts").rglob("wqy-zenhei*")), "the font that the error advises does not help"
