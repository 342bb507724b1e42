"""Output files are replaced atomically, and no temporary file outlives the process."""

import os
import signal
import subprocess
import sys
import time

import pytest

from betahat import BetahatError
from betahat.core.files import defer_replacements, open_temporary_directory, replacing

PROGRAM = """
import os, signal, sys, threading, time
from betahat.core.files import create_temporary_directory, replacing

def write_files():
    (create_temporary_directory(write_files) / "copy").write_text("private")
    with replacing(os.environ["TMPDIR"] + "/model.json"):
        print("ready", flush=True)
        for _ in range(3000):  # A signal just before a sleep is handled only after it.
            time.sleep(0.01)
"""


def terminate_program(code, directory, signal_number):
    """Run `PROGRAM + code`, signal it once it is ready, and return its exit status."""
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM + code],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(directory)},
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        assert len(list(directory.iterdir())) == 2
        process.send_signal(signal_number)
    return process.returncode


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_removes_temporary_files_and_keeps_exit_status(tmp_path, signal_number):
    code = "signal.signal(signal.SIGHUP, signal.SIG_DFL); write_files()"
    assert terminate_program(code, tmp_path, signal_number) == -signal_number
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("code", "expected_status"),
    [
        ("thread = threading.Thread(target=write_files); thread.start(); thread.join()", -15),
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); write_files()", 7),
        ("signal.signal(signal.SIGTERM, lambda *_: os._exit(8)); write_files()", 8),
    ],
)
def test_signal_removes_files_where_no_handler_can_be_installed(tmp_path, code, expected_status):
    assert terminate_program(code, tmp_path, signal.SIGTERM) == expected_status
    wait_until(lambda: not list(tmp_path.iterdir()))


@pytest.mark.parametrize("child_exit", ["signal.raise_signal(signal.SIGTERM)", "sys.exit()"])
def test_forked_child_keeps_parent_directory(child_exit):
    code = f"""
directory = create_temporary_directory(write_files)
if not os.fork():
    {child_exit}
os.wait()
assert directory.exists()
"""
    subprocess.run([sys.executable, "-c", PROGRAM + code], check=True)


def test_temporary_directory_is_private_and_removed():
    with open_temporary_directory() as directory:
        (directory / "copy").write_text("private")
        assert directory.stat().st_mode & 0o077 == 0
    assert not directory.exists()


def test_read_only_file_is_not_replaced(tmp_path):
    path = tmp_path / "model.json"
    path.write_text("approved")
    path.chmod(0o444)
    with pytest.raises(BetahatError, match=r"model\.json.*read-only"), replacing(path) as file:
        file.write(b"new")
    assert path.read_text() == "approved"


def test_failed_transaction_replaces_no_file(tmp_path):
    path = tmp_path / "first"
    path.write_text("old")

    def write_files(*paths):
        with defer_replacements():
            for target in paths:
                with replacing(target) as file:
                    file.write(b"new")

    with pytest.raises(BetahatError, match="No such file"):
        write_files(path, tmp_path / "missing" / "second")
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"first": "old"}
    write_files(path, tmp_path / "second")
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"first": "new", "second": "new"}
