import pytest

from whiffletree.proxy.errors import InputError
from whiffletree.proxy.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (path := tmp_path / "a.txt").write_bytes(f"café{end}b{end}".encode(encoding))
    assert read_text(path) == "café\nb\n"


def test_a_file_that_cannot_be_read_is_named_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt: No such file"):
        read_text(path := tmp_path / "a.txt")
    path.write_bytes(b"\xef\xbb\xbfa\n\xe9")
    with pytest.raises(InputError, match=r"a\.txt:2: not UTF-8"):
        read_text(path)
