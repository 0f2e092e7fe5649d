"""Text that a detector could take for something else."""

import pytest

import singe
from singe import data


@pytest.mark.parametrize("name", ["MZ", "ID3", "PAR1x", "OTTO", "GIF87a", "qoif"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_a_header_may_start_as_a_binary_format_does(name, encoding, tmp_path):
    (path := tmp_path / "t.csv").write_bytes(f"{name},city\n1,Köln\n".encode(encoding))
    assert list(data.CSV(path)) == [{name: 1, "city": "Köln"}]


@pytest.mark.parametrize("code", ["\x00", "\x01", "\x08"])
def test_a_short_file_may_have_a_control_code(code, tmp_path):
    (path := tmp_path / "t.csv").write_bytes(f"id,text\n1,he{code}llo\n2,é\n".encode())
    assert [row["text"] for row in data.CSV(path)] == [f"he{code}llo", "é"]


def test_the_warning_for_windows_1252_says_where_utf_8_fails(tmp_path):
    (path := tmp_path / "t.csv").write_bytes(b"MZ,city\n1,Bonn\n2,K\xf6ln\n")
    with pytest.warns(singe.SingeWarning, match="line 3: the byte 0xf6 is not valid utf-8"):
        assert data.CSV(path)[1]["city"] == "Köln"
