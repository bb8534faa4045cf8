import codecs

import pytest

from rondel.text.decoding import decode

TEXT = "nœud1 slots=2 # 🖥\r\n"


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        (TEXT.encode(), TEXT),
        (TEXT.encode("utf-8-sig"), TEXT),
        (codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"), TEXT),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), TEXT),
        (b"node1 # caf\xe9\n", "node1 # caf\ufffd\n"),
        (codecs.BOM_UTF16_LE + b"a\0b", "a\ufffd"),
    ],
)
def test_text_is_read_as_editors_and_shells_save_it(data, text):
    assert decode(data) == text
