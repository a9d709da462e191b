"""No command replaces a file that autofix did not write, and a patch keeps what the author wrote."""

import os
import subprocess
import threading

import pytest
from support import FACTORY, command, job_for

import autofix
from autofix.files.writing import write_outputs


@pytest.fixture(autouse=True)
def model(folder):
    (folder / "model.py").write_text(FACTORY)


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "model.py:build", "--html"],
        ["verify", "model.py:build", "model.py:build", "--html"],
        ["fix", "model.py:build", "--save"],
        ["corpus", ".", "--junit"],
    ],
    ids=" ".join,
)
def test_output_replaces_no_source_and_no_other_file(folder, arguments):
    (folder / "weights.pt").write_text("a week of training")
    result = command(*arguments, "weights.pt")
    assert result.exit_code == 2 and "autofix did not write it" in result.stderr
    result = command(*arguments, "model.py", "--force")
    assert result.exit_code == 2 and "is a source file" in result.stderr
    assert ((folder / "weights.pt").read_text(), (folder / "model.py").read_text()) == ("a week of training", FACTORY)


def test_folder_is_renewed_only_while_it_is_as_autofix_left_it(folder):
    (output := folder / "out/model.py").parent.mkdir()
    output.write_text("unrelated")
    assert "autofix did not write it" in command("fix", "model.py:build", "-o", "out").stderr
    assert os.listdir("out") == ["model.py"] and output.read_text() == "unrelated"
    assert command("fix", "model.py:build", "-o", "out", "--force").exit_code == 0

    (folder / "model.py").write_text(FACTORY.replace("* 2", "* 5"))
    assert command("fix", "model.py:build", "-o", "out").exit_code == 0 and "* 5" in output.read_text()

    output.write_text(edited := output.read_text() + "# mine\n")
    result = command("fix", "model.py:build", "-o", "out")
    assert result.exit_code == 2 and "has changed since autofix wrote it" in result.stderr
    assert output.read_text() == edited


def test_writes_go_through_links_and_pipes(folder):
    for name in ("real", "shared"):
        (folder / name).touch()
    (folder / "link").symlink_to("real")
    (folder / "twin").hardlink_to("shared")
    os.mkfifo("pipe")
    read = []
    reader = threading.Thread(target=lambda: read.append((folder / "pipe").read_bytes()))
    reader.start()
    write_outputs({folder / name: b"new" for name in ("link", "twin", "pipe")}, force=False)
    reader.join()
    assert (folder / "link").is_symlink() and (folder / "pipe").is_fifo()
    assert [(folder / "real").read_bytes(), (folder / "shared").read_bytes(), *read] == [b"new"] * 3


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_write_keeps_the_owner(folder):
    os.chown("model.py", 1234, 5678)
    write_outputs({}, force=False, edits={folder / "model.py": b"new"})
    assert (os.stat("model.py").st_uid, os.stat("model.py").st_gid) == (1234, 5678)


BRANCH = """
    def forward(self, x):
        if x.sum() > 0:  # c1
            # c2
            {first}  # c3
            # c4
        # c5
        elif x.max() < -1:  # c6
            x = x - 1
            # c7
        else:  # c8
            {last}
            # c9
        # c10
        return x
"""
LOOP = """
    def forward(self, x):
        for row in range(x.shape[0]):  # c1
            # c2
            x = self.linear(x)  # c3
            # c4
        # c5
        if x.isnan().any():  # c6
            # c7
            raise ValueError("NaN")  # c8
            # c9
        # c10
        return x
"""


@pytest.mark.parametrize(
    "source",
    [BRANCH.format(first="x = self.linear(x)", last="x = -x"), BRANCH.format(first="return x", last="x = -x"), LOOP],
    ids=["branch", "early return", "loop and raise"],
)
def test_every_comment_stays(load, source):
    job = job_for(load, source, "torch.randn(3, 4)", "({0: n},)")
    lines = autofix.report(autofix.repair(**job, examples=24)).diff.splitlines()
    for comment in (f"# c{number}" for number in range(1, 11)):
        signs = [line[0] for line in lines if line.endswith(comment)]
        assert signs.count("+") >= signs.count("-"), comment


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("model.py", ("# coding: latin-1\n" + FACTORY.replace("this", "größe")).encode("latin-1")),
        ("model.py", FACTORY.replace("from torch import nn\n\n\n", "nn = torch.nn\n").encode("utf-8-sig")),
        ("my model.py", FACTORY.replace("\n", "\r\n").encode()),
    ],
    ids=["latin-1", "bom", "spaces and crlf"],
)
def test_diff_file_applies(folder, name, data):
    (folder / name).write_bytes(data)
    assert command("fix", f"{name}:build", "-o", "out").exit_code == 0
    for tool in (["git", "apply"], ["patch", "--binary", "-p1", "-i"]):
        subprocess.run([*tool, "out/changes.diff"], check=True, capture_output=True)
        assert (folder / name).read_bytes() == (folder / "out" / name).read_bytes() != data
        (folder / name).write_bytes(data)
