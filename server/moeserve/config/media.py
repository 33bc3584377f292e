"""Where a request's images may come from, and how large they may be."""

import re
from typing import Annotated

from moeserve.config.section import Section, flag


class MediaSettings(Section, frozen=True):
    allowed_media_domains: Annotated[
        tuple[str, ...], flag("the only hosts that image URLs may name; without it, any public address")
    ] = ()
    allowed_local_media_path: Annotated[
        tuple[str, ...], flag("folders from which `file:` URLs may be read", "--allowed-local-media-paths")
    ] = ()
    media_url_timeout: Annotated[float, flag("seconds for all of a request's downloads", gt=0)] = 10
    media_url_max_file_size_mb: Annotated[
        float, flag("the most MiB that a request's image URLs may hold together", gt=0)
    ] = 64
    max_image_pixels: Annotated[
        int, flag("the most pixels in an image, before resizing", ge=1, le=178_956_970)  # Pillow's own limit
    ] = 2**27
    max_request_pixels: Annotated[int, flag("the most pixels to decode for one request", ge=1)] = 2**30
    mm_processor_cache_gb: Annotated[
        float, flag("GiB of resized images that the API processes keep", ge=0, le=2**20)
    ] = 1

    def __post_init__(self) -> None:
        for host in self.allowed_media_domains:
            if re.search(r"[/,*\s]|]:", host) or host.count(":") == 1:  # it could never match
                raise ValueError(
                    "--allowed-media-domains takes whole host names with spaces between them, "
                    f"and no scheme, port or wildcard, not {host!r}"
                )
