"""Reading the files of a run directory."""

import pytest
import torch

from torchrl_ec import runs


@pytest.mark.parametrize(
    "content",
    [
        "frames,score\n128,\n256,1.5\n",
        "\ufeffFRAMES,Score\r\n128,\r\n256,1.5\r\n",
        '\nframes , "score",\n128\n,,\n256.0, "1.5",\n\n',
    ],
)
def test_log_dialects_are_parsed(tmp_path, content):
    (tmp_path / "log.csv").write_bytes(content.encode())
    assert runs.read_log(tmp_path) == [{"frames": 128}, {"frames": 256, "score": 1.5}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"frames;score\n128;8,5\n", "header"),
        (b"frames,score,score\n128,1,2\n", "unique"),
        (b"frames,score\n128,8,5\n", "line 2: expected 2 values"),
        (b"frames,score\n1.024,8\n", "line 2: 'frames' must be an integer"),
        (b"frames,score\n128,high\n", "line 2.*high"),
        ("frames,score\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_ambiguous_log_is_reported(tmp_path, content, message):
    (tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(runs.RunError, match=message) as error:
        runs.read_log(tmp_path)
    assert "log.csv" in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "valid JSON"), ("[]", "format_version"), ('{"format_version": 3}', "Upgrade")],
)
def test_invalid_config_is_reported(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(runs.RunError, match=rf"config\.json.*{message}"):
        runs.read_settings(tmp_path)


def test_invalid_policy_file_is_reported(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no .*policy\.pt"):
        runs.load_policy(tmp_path)
    (tmp_path / "policy.pt").write_text("text")
    with pytest.raises(runs.RunError, match="Cannot read"):
        runs.load_policy(tmp_path)
    torch.save({"format_version": 2}, tmp_path / "policy.pt")
    with pytest.raises(runs.RunError, match="contains no policy"):
        runs.load_policy(tmp_path)
