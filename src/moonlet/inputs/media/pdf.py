"""Renders a PDF's pages as images, each when it is needed, and in slices between which other requests have a turn."""

import hashlib
import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import Image

from moonlet.common.errors import RequestError
from moonlet.inputs.budget import stop_if_abandoned, take

_LONGEST_SIDE = 1568  # enough for small print on A4, at about 135 dots per inch
_RENDER_BYTES = 64 * 2**20  # the bitmap, its copies, and a scan that the page may hold
_PDFIUM = threading.Lock()  # the library is not thread-safe, even across documents
_NEXT = threading.Lock()


@dataclass(frozen=True)
class Page:
    document: bytes
    digest: bytes  # of the document
    number: int


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024]


def pages_of(data: bytes, max_pages: int) -> list[Page]:
    if not is_pdf(data):
        raise RequestError("the file is not a PDF, the only kind that a file part may hold")
    with _opened(data) as document:
        if (count := len(document)) > max_pages:
            raise RequestError(f"the PDF has {count} pages, and the limit is {max_pages} (--max-pdf-pages)")
    digest = hashlib.sha256(data).digest()
    return [Page(data, digest, number) for number in range(count)]


def render(page: Page) -> Image.Image:
    take(_RENDER_BYTES)
    with _opened(page.document) as document:
        document.init_forms()
        return _draw(document[page.number])


def _draw(page: Any) -> Image.Image:
    """As pypdfium2's `render` does, but through PDFium's progressive interface."""
    from pypdfium2 import PdfBitmap, PdfiumError, internal, raw

    scale = _LONGEST_SIDE / max(*page.get_size(), 1)
    width, height = (max(1, math.ceil(side * scale)) for side in page.get_size())
    pause = raw.IFSDK_PAUSE(version=1)
    internal.set_callback(pause, "NeedToPauseNow", lambda _: True)  # asked after every hundred objects

    # Closed here, and not whenever the garbage collector gets to it on some other thread.
    with closing(PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR)) as bitmap:
        raw.FPDFBitmap_FillRect(bitmap, 0, 0, width, height, 0xFFFFFFFF)
        target = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT
        try:
            status = raw.FPDF_RenderPageBitmap_Start(*target, pause)
            while status == raw.FPDF_RENDER_TOBECONTINUED:
                _PDFIUM.release()
                _await_turn()
                stop_if_abandoned()
                status = raw.FPDF_RenderPage_Continue(page, pause)
        finally:
            raw.FPDF_RenderPage_Close(page)
        if status != raw.FPDF_RENDER_DONE:
            raise PdfiumError("a page cannot be drawn")
        if page.formenv:
            raw.FPDF_FFLDraw(page.formenv, *target)
        image: Image.Image = bitmap.to_pil()  # a copy, since Pillow has no BGR
        return image


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    import pypdfium2

    _await_turn()
    try:
        stop_if_abandoned()
        with closing(pypdfium2.PdfDocument(data)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        raise RequestError(f"the PDF cannot be read: {error}") from None
    finally:
        _PDFIUM.release()


def _await_turn() -> None:
    """With one lock alone, the thread that lets go would take it again before another had woken."""
    with _NEXT:
        _PDFIUM.acquire()
