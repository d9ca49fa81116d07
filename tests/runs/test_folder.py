from wdd.runs.folder import RunFolder


def test_removing_a_checkpoint_removes_a_save_that_a_kill_cut_short(tmp_path):
    folder = RunFolder(tmp_path)
    folder.checkpoint.parent.mkdir()
    folder.checkpoint.write_bytes(b"whole")
    folder.checkpoint.with_name(".last.ckpt.partial").write_bytes(b"half")
    folder.remove_checkpoint()
    assert list(folder.checkpoint.parent.iterdir()) == []
