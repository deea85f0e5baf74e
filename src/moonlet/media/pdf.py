"""Renders a PDF's pages as images."""

import threading
from typing import Any

from PIL import Image

from moonlet.errors import RequestError

_LONGEST_SIDE = 1568  # enough for small print on A4, at about 135 dots per inch
_PDFIUM = threading.Lock()  # the library is not thread-safe, even across documents


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024]


def render_pages(data: bytes, max_pages: int) -> list[Image.Image]:
    import pypdfium2

    if not is_pdf(data):
        raise RequestError("the file is not a PDF, the only kind that a file part may hold")
    with _PDFIUM:
        try:
            document = pypdfium2.PdfDocument(data)
            try:
                if len(document) > max_pages:
                    raise RequestError(
                        f"the PDF has {len(document)} pages, and the limit is {max_pages} (--max-pdf-pages)"
                    )
                document.init_forms()
                return [_render(page) for page in document]
            finally:
                document.close()
        except pypdfium2.PdfiumError as error:
            raise RequestError(f"the PDF cannot be read: {error}") from None


def _render(page: Any) -> Image.Image:
    bitmap = page.render(scale=_LONGEST_SIDE / max(*page.get_size(), 1))
    image: Image.Image = bitmap.to_pil().convert("RGB").copy()
    bitmap.close()  # here, and not whenever the garbage collector gets to it on some other thread
    return image
