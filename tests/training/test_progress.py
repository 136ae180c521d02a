from training.harness import train

from longlag.training.callbacks import progress


def test_a_log_file_gets_the_bar_as_whole_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 1e-9)
    train(tmp_path)
    log = capsys.readouterr().err
    assert "12/12" in log and "\r" not in log
    assert all(line.count("/12") == 1 and line.endswith("]") for line in log.splitlines() if "/12" in line)
