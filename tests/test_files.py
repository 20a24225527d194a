import os
import shutil

from singa_lite.files import replacing


def write(path, text):
    with replacing(path) as draft:
        draft.write_text(text)


def test_a_draft_in_progress_is_left_alone(tmp_path):
    with replacing(tmp_path / "net") as draft:
        draft.write_text("slow")
        write(tmp_path / "net", "quick")
    assert (tmp_path / "net").read_text() == "slow" and os.listdir(tmp_path) == ["net"]


def test_a_draft_that_nobody_holds_is_cleared_away(tmp_path):
    (tmp_path / ".draft-of-a-letter" / "net[1]").mkdir(parents=True)
    with replacing(tmp_path / "net[1]") as draft:
        draft.write_text("old")
        shutil.copytree(draft.parent.parent, tmp_path / ".draft-killed")  # A copy has no holder.
    write(tmp_path / "net[1]", "new")
    assert sorted(os.listdir(tmp_path)) == [".draft-of-a-letter", "net[1]"]
