import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypdfium2
import pytest

from moonlet import RequestError
from moonlet.inputs.budget import Abandoned, MemoryBudget
from moonlet.inputs.media import pdf
from moonlet.inputs.media.pdf import pages_of, render
from tests.support.samples import encoded, picture

FIELD = b"/Annots[<</Subtype/Widget/FT/Tx/T(name)/V(Filled in)/DA(/Helv 40 Tf)/Rect[10 10 290 90]>>]"


def drawing(strokes, page=b""):
    """PDFium rebuilds the table of objects that this lacks."""
    lines = b"".join(b"%d 0 m 300 %d l S " % (n % 300, n % 200) for n in range(strokes))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[]/NeedAppearances true>>>>",
        b"<</Type/Pages/Count 1/Kids[3 0 R]>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 200]/Contents 4 0 R%s>>" % page,
        b"<</Length %d>>stream\n%s\nendstream" % (len(lines), lines),
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF"


@pytest.mark.parametrize(
    "data",
    [drawing(250), drawing(5, b"/Rotate 90"), drawing(0, FIELD), encoded(picture(600, 800), "PDF")],
    ids=["lines", "turned", "form", "scan"],
)
def test_a_page_drawn_in_slices_is_the_page_drawn_at_once(data):
    (document := pypdfium2.PdfDocument(data)).init_forms()
    wanted = document[0].render(scale=1568 / max(document[0].get_size())).to_pil().convert("RGB")
    document.close()
    assert np.std(wanted) > 1 and np.array_equal(render(*pages_of(data, 1)), wanted)


@pytest.mark.parametrize(("data", "cause"), [(b"%PDF-1.4 and no more", "cannot be read"), (b"text", "not a PDF")])
def test_refusals(data, cause):
    with pytest.raises(RequestError, match=cause):
        pages_of(data, 1)


def test_a_small_page_passes_a_heavy_one_which_stops_when_it_is_abandoned(monkeypatch):
    [heavy], [small], drawing_heavy = pages_of(drawing(100_000), 1), pages_of(drawing(1), 1), threading.Event()
    monkeypatch.setattr(pdf, "_draw", lambda page, draw=pdf._draw: (drawing_heavy.set(), draw(page))[1])
    with ThreadPoolExecutor(2) as pool:
        with MemoryBudget(2**30).request():
            slow = pool.submit(contextvars.copy_context().run, render, heavy)
            assert drawing_heavy.wait(30)
            pool.submit(render, small).result(30)
        assert isinstance(slow.exception(30), Abandoned)
