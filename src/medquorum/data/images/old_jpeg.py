"""DICOM's lossless and 12-bit JPEG, which only GDCM decodes under a permissive licence.

GDCM aborts on some damaged files, so it runs in a process of its own, which ends when this one does.
"""

import importlib
import os
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

_LOCK = threading.Lock()


def decoded(path: Path) -> bytes:
    """The file's pixel data, uncompressed."""
    with _LOCK:
        process = _process()
        if process.stdin is None or process.stdout is None:
            raise TypeError("the process has no pipes")
        try:
            process.stdin.write(bytes(path).hex().encode() + b"\n")
            process.stdin.flush()
            length = int.from_bytes(process.stdout.read(8), "little")
            if not length or len(content := process.stdout.read(length)) < length:
                raise ValueError("its JPEG data is damaged")
        except BaseException:
            _process.cache_clear()
            process.kill()
            process.communicate()
            raise
        return content


@cache
def _process() -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    )


def _serve() -> None:
    gdcm = importlib.import_module("gdcm")
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # Whatever GDCM prints must not be taken for pixels.
        for line in sys.stdin:
            with Path(os.fsdecode(bytes.fromhex(line))).open("rb") as file:
                reader = gdcm.ImageReader()
                reader.SetFileName(f"/dev/fd/{file.fileno()}")  # It takes only names that are valid text.
                text = reader.Read() and reader.GetImage().GetBuffer()
            content = (text or "").encode("utf-8", "surrogateescape")
            answers.write(len(content).to_bytes(8, "little") + content)
            answers.flush()


if __name__ == "__main__":
    _serve()
