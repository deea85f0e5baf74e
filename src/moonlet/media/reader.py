"""From a media part's source to decoded content."""

from dataclasses import dataclass

from PIL import Image

from moonlet.media.fetch import Fetcher
from moonlet.media.image import as_seen, decode_image


@dataclass(frozen=True)
class MediaReader:
    fetch: Fetcher

    def image(self, source: object) -> Image.Image:
        return as_seen(source) if isinstance(source, Image.Image) else decode_image(self.fetch(source))
