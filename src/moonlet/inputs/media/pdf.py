"""Renders a PDF's pages as images. PDFium is not thread-safe, but a worker process has only one thread that decodes."""

import ctypes
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import Image

from moonlet.common.errors import RequestError

_LONGEST_SIDE = 1568  # enough for small print on A4, at about 135 dots per inch
_MIN_TEXT_WIDTH = 0.01  # in points


@dataclass(frozen=True)
class Page:
    """The source of an image. A page is rendered only when it is needed."""

    document: bytes
    digest: bytes  # of the document
    number: int  # from 0


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024]


def count_pages(data: bytes) -> int:
    with _open_document(data) as document:
        return len(document)


def render_page(data: bytes, number: int) -> Image.Image:
    import pypdfium2

    with _open_document(data) as document:
        document.init_forms()
        page = document[number]
        with closing(page.render(scale=_LONGEST_SIDE / max(*page.get_size(), 1))) as bitmap:
            image: Image.Image = bitmap.to_pil().convert("RGB")  # This copies, so the bitmap can be closed.
        # Flattening makes the text of form fields and annotations part of the page, once that is loaded again.
        pypdfium2.raw.FPDFPage_Flatten(page, pypdfium2.raw.FLAT_NORMALDISPLAY)
        page.close()
        _check_fonts(document[number], number)
        return image


@contextmanager
def _open_document(data: bytes) -> Iterator[Any]:
    import pypdfium2

    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        raise RequestError(f"the PDF cannot be read: {error}") from None


def _check_fonts(page: Any, number: int) -> None:
    """PDFium replaces a font that is not embedded by one of the machine's, and leaves out the glyphs that this lacks.

    A missing letter or digit would change what the page says. A missing bullet does not. Characters without a known
    meaning are usually such symbols, unless they make up most of the page.
    """
    from pypdfium2 import raw

    _outline_empty_text(page)
    with closing(page.get_textpage()) as text:
        count = text.count_chars()
        unknown = 0
        for index, character, font in _characters_without_glyphs(text):
            if raw.FPDFText_HasUnicodeMapError(text, index):
                unknown += 1
                if unknown > count / 2:
                    raise _missing_font(font, number)
            elif unicodedata.category(character)[0] in "LN":
                raise _missing_font(font, number, character)


def _outline_empty_text(page: Any) -> None:
    """A lone character without a glyph has no width, and PDFium leaves such objects out of a page's text.

    An outline gives it a width. This changes the page, so it must already have been drawn.
    """
    from pypdfium2 import raw

    for each in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        left, _, right, _ = each.get_bounds()
        if right - left < _MIN_TEXT_WIDTH and _is_visible(each):
            raw.FPDFTextObj_SetTextRenderMode(each, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(each, 1)
            raw.FPDFPageObj_Transform(each, 1, 0, 0, 1, 0, 0)  # This makes PDFium measure it again.


def _is_visible(text_object: Any) -> bool:
    """The text that OCR lays over a scan is invisible."""
    from pypdfium2 import raw

    return raw.FPDFTextObj_GetTextRenderMode(text_object) != raw.FPDF_TEXTRENDERMODE_INVISIBLE


def _characters_without_glyphs(text: Any) -> Iterator[tuple[int, str, Any]]:
    """Yields the index, the character and the font of each visible one that no font can draw."""
    from pypdfium2 import raw

    for index in range(text.count_chars()):
        text_object = raw.FPDFText_GetTextObject(text, index)
        if not text_object or not _is_visible(text_object):
            continue
        font = raw.FPDFTextObj_GetFont(text_object)
        code_point = raw.FPDFText_GetUnicode(text, index)
        if raw.FPDFFont_GetIsEmbedded(font) or raw.FPDFFont_GetGlyphPath(font, code_point, 1):
            continue
        yield index, chr(min(code_point, 0x10FFFF)), font


def _missing_font(font: Any, page_number: int, character: str = "") -> RequestError:
    from pypdfium2 import raw

    name = ctypes.create_string_buffer(128)
    raw.FPDFFont_GetBaseFontName(font, name, len(name))
    font_name = name.value.decode(errors="replace")
    return RequestError(
        f"page {page_number + 1} of the PDF uses the font {font_name!r} without embedding it, "
        "and no installed font can draw its text. Save the PDF with its fonts embedded, or install "
        "a font for this script on the server (for Chinese, Japanese and Korean, Debian has fonts-wqy-zenhei)",
        detail=f"the first missing character is {character!r}" if character else "",
    )
