import os
import pty
import subprocess
import sys

import pytest

import torchferry as ferry

LOOP = """
import time, torchferry as ferry
for _ in ferry.progress_bar(range(2), label="outer"):
    for _ in ferry.progress_bar(range({count}), label="inner"):
        time.sleep(0.05)
"""


def on_a_terminal(code):
    reader, writer = pty.openpty()
    subprocess.run(["stty", "rows", "24", "cols", "80"], stdin=writer, check=True)
    process = subprocess.Popen([sys.executable, "-c", code], stderr=writer)
    os.close(writer)
    output = b""
    with open(reader, "rb", 0) as terminal:
        try:
            while chunk := terminal.read(4096):
                output += chunk
        except OSError:  # The other end has closed.
            pass
    assert process.wait() == 0
    return output.decode()


@pytest.mark.slow
def test_a_terminal_gets_nested_bars_once_work_is_slow():
    assert on_a_terminal(LOOP.format(count=0)) == ""
    output = on_a_terminal(LOOP.format(count=25))
    assert output.index("outer") < output.index("inner")
    assert "100%" in output.splitlines()[-1] and "outer" in output.splitlines()[-1]


def test_a_log_gets_a_few_plain_lines(capsys):
    ferry.Recipe(lambda batch: {"lo\nss\x1b": 0.5}, range(1000), progress=True).run(1)
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert 1 <= len(lines) <= 4
    assert all(line.isprintable() for line in lines)
    assert "1000/1000" in lines[-1] and r"lo\nss\x1b=0.5" in lines[-1]


def test_silence_and_laziness(capsys):
    items = iter(range(5))
    assert next(ferry.progress_bar(items, progress=False)) == 0
    assert list(ferry.progress_bar(items)) == [1, 2, 3, 4]
    assert capsys.readouterr().err == ""
    with pytest.raises(TypeError, match="progress"):
        ferry.progress_bar([], progress="yes")


@pytest.mark.slow
def test_a_notebook_gets_a_bar(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    manager, client = start_new_kernel(cwd=str(tmp_path))
    messages = []
    try:
        reply = client.execute_interactive(
            LOOP.format(count=15), output_hook=messages.append, timeout=60
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    # It is text on a stream, or a widget where ipywidgets is installed.
    shown = [str(m["content"]) for m in messages if m["msg_type"] in ("stream", "comm_msg")]
    assert any("outer: 100%" in text for text in shown)
