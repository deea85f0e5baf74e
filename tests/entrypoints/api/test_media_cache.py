from tests.support.samples import data_url, encoded, picture, user
from tests.support.servers import serving_here


def test_a_pdfs_pages_are_cached_and_media_that_overflow_the_context_are_not(omni):
    pages = encoded(picture(64, 64), "PDF", save_all=True, append_images=[picture(64, 64, 1)])
    document = {"messages": user({"type": "file", "file": {"file_data": data_url(pages)}}), "max_tokens": 1}
    with serving_here(omni, max_model_len=32) as server:  # a page at full size is 36 tokens
        cache = server.engine.prompter.expansions.cache
        for pixels, status, hits in (1024, 200, 0), (1024, 200, 2), (10**6, 400, 2), (10**6, 400, 2):
            reply = server.chat(**document, mm_processor_kwargs={"max_pixels": pixels})
            assert (reply.status_code, cache.hits) == (status, hits)
