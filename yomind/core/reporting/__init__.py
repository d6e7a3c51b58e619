"""What every HTML report shares: a base template, its style and gallery, embedded images and plots.

A report's template extends `base.html.jinja` and fills the blocks `title`, `subtitle`, `content` and, for extra
styles, `head`. Its macros come from `macros.html.jinja` and `plots.html.jinja`. A page is one self-contained file.
"""

from yomind.core.reporting.formatting import format_interval, get_display_name
from yomind.core.reporting.images import ImageSource, Thumbnails, encode_data_uri
from yomind.core.reporting.page import ORIGIN_LABELS, write_page

__all__ = [
    "format_interval",
    "ORIGIN_LABELS",
    "ImageSource",
    "Thumbnails",
    "encode_data_uri",
    "get_display_name",
    "write_page",
]
