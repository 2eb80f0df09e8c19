"""The zips that NumPy and PyTorch keep tensors in. None may expand without bound, or run code."""

import io
import lzma
import shutil
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

# What these libraries raise for a damaged file.
DAMAGE = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, AssertionError),
    *(zipfile.BadZipFile, lzma.LZMAError, zlib.error, tokenize.TokenError, SyntaxError, OverflowError),
)
_PIECE = 4096  # zipfile unpacks LZMA a whole piece at a time, however large that comes out


def reason_for(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error).split(". ")[0].strip() or "it ends too early"


def open_zip(file: Path, allowance: int = 2**20) -> zipfile.ZipFile:
    """Weights hardly compress, so beyond `allowance` bytes it may not expand far."""
    archive = zipfile.ZipFile(file)
    members, size = archive.infolist(), file.stat().st_size
    if sum(member.file_size for member in members) > allowance + 20 * size:
        archive.close()
        raise ValueError("it expands further than weights ever do")
    if any(member.compress_type == zipfile.ZIP_BZIP2 for member in members):
        archive.close()
        raise ValueError("it is packed with bzip2, which cannot be unpacked within a bound")
    return archive


def array_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], str]:
    """An array's shape and type, to be checked before room is made for it."""
    with archive.open(name) as member:
        head = io.BytesIO(member.read(_PIECE))
    is_first = np.lib.format.read_magic(head) == (1, 0)
    shape, _, kind = (np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0)(head)
    return shape, kind.str


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        shutil.copyfileobj(member, content := io.BytesIO(), _PIECE)
    content.seek(0)
    return np.lib.format.read_array(content, allow_pickle=False)
