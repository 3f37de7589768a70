"""The marks by which outputs are known, and their locks."""

import errno
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from vca_gen import UserError
from vca_gen.runtime.storage import file_digests
from vca_gen.runtime.storage.files import sole_writer
from vca_gen.runtime.storage.outputs import Outputs, is_own
from vca_gen.runtime.tables import Table

RESULT = {"metrics": {"fid": 1.0}, "protocol": {}, "skipped": {}}


@pytest.mark.parametrize(
    ("text", "own"),
    [
        (json.dumps(RESULT), True),
        (json.dumps({"before": "x" * 10**5} | RESULT | {"after": "x" * 10**5}), True),
        (json.dumps({"my results": [RESULT]}), False),
        (json.dumps(RESULT)[:-1], False),
    ],
    ids=["plain", "large", "nested in a user's file", "cut short"],
)
def test_a_result_is_a_whole_object_with_its_keys_at_the_top(text, own):
    Path("result.json").write_text(text)
    assert is_own(Path("result.json"), "result") == own


@pytest.mark.parametrize("name", ["table.md", "table.tex", "table.csv"])
def test_a_table_is_of_no_other_kind_and_a_document_around_it_is_the_user_s(name):
    Table([{"name": "a", "FID": 1.0}]).write(path := Path(name))
    assert is_own(path, "table") and not is_own(path, "result") and not is_own(path, "statistics")
    path.write_text(f"My paper.\n{path.read_text()}The end.\n")
    assert not is_own(path, "table")


def test_a_file_system_without_locks_gets_no_marker_that_would_outlive_a_kill(monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    with pytest.raises(UserError, match="have locks"), sole_writer(Path("run")):
        pass
    with Outputs() as first, Outputs() as second:
        first.file(Path("grid.png"), "--out", "grid")
        second.file(Path("grid.png"), "--out", "grid")
    monkeypatch.setattr(file_digests, "FEWEST_REMEMBERED", 1)
    Path("file").write_text("content")
    assert np.all(file_digests.file_digests(Path(), ["file"]))


def test_a_folder_on_a_read_only_parent_needs_no_lock_beside_it():
    Path("mounted").mkdir()
    read_only = mock.Mock(side_effect=OSError(errno.EROFS, "read-only file system"))
    with mock.patch("os.open", read_only), mock.patch.object(Path, "unlink", read_only), Outputs() as outputs:
        outputs.folder(Path("mounted"), "--sample-dir")
