"""Tells how an editor, a shell or a spreadsheet saved a text file."""

import codecs

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def is_archive(start: bytes) -> bool:
    """Whether a file is a zip, an old Office document or gzipped."""
    return start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"))


def encoding_of(start: bytes) -> str:
    """From a file's first four bytes. Without a mark, its first character is taken to be ASCII."""
    for mark, encoding in _ENCODING_OF_MARK.items():
        if start.startswith(mark):
            return encoding
    if 0 in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8"
