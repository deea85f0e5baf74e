"""Turns the files in a request into pixels and sound.

`reader.py` is the way in. It gets a file's bytes through `fetch.py`, and has `pool.py` lend it a worker process.
`worker.py` is that process's program, and only it runs the decoders in `image.py`, `pdf.py`, `audio.py` and `video.py`
on a client's file. Nothing here imports torch, so a worker starts quickly.
"""
