"""Decoding of users' text files. It does not import pandas, so that scoring JSON starts quickly."""

import json
import logging
import re
import unicodedata
from pathlib import Path

from dataset_scripts.messages import read_bytes

MAX_TEXT_BYTES = 200_000_000
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MISSING_VALUES = ("n/a", "#n/a", "na", "nan", "null")
ENCODING_HINT = "Save it as UTF-8 text (in a spreadsheet: 'CSV UTF-8')."

# Sequences that occur in other encodings decoded as Windows-1252, but not in Western European text.
MOJIBAKE = re.compile(
    r"[\ufffdƒ†‡ˆ‰ŠšŽž˜Ÿ¤¦¨¯¸¬¶ðþýÐÞÝ]|[À-ÿ]{4}|[a-z][À-ÖØ-ÞŒ]|[À-ÖØ-ÞŒ][¡-¿€‚„‹›]|[¡-¿][¡-£¥§©±-³¹¼-¾]"
    r"|[A-Za-zà-ÿ][¡-§©«±-µ¹¼-¿‚„‹][A-Za-zÀ-ÿ]"
)

logger = logging.getLogger(__name__)


def read_text(path: Path | str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a Unicode or Windows-1252 file, with every line ending as a newline."""
    content = read_bytes(path, max_bytes)
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
        _require_western_text(path, text)
    if "\0" in text:
        raise ValueError(f"{path} is not a text file. {ENCODING_HINT}")
    return text.removeprefix("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _require_western_text(path: Path | str, text: str) -> None:
    """Nearly any bytes are valid Windows-1252, so only the decoded characters can reveal another encoding."""
    if "\0" in text:
        raise ValueError(f"{path} is not a text file, or is truncated. {ENCODING_HINT}")
    mojibake = MOJIBAKE.search(text)
    if match := mojibake or re.search(r"[^\x00-\x7f]", text):
        line = max(text.count(ending, 0, match.start()) for ending in "\r\n") + 1
        excerpt = text[max(match.start() - 15, 0) : match.end() + 15]
        if mojibake:
            raise ValueError(
                f"{path}, line {line}: the encoding is not UTF-8 or Windows-1252 ({excerpt!r}). {ENCODING_HINT}"
            )
        logger.warning("%s is not UTF-8, and is read as Windows-1252: line %d has %r.", path, line, excerpt)


def normalize_text(text: str) -> str:
    """Collapse whitespace to single spaces, and apply Unicode NFC normalization."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def normalize_header(cell: str) -> str:
    """Return the form in which headers are compared: `Stim File` is `stim_file`."""
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def normalize_integer(cell: str) -> str:
    """Convert "1.0" to "1": pandas writes integers as floats if a column has a missing value."""
    return re.sub(r"^(\d+)\.0+$", r"\1", cell)
