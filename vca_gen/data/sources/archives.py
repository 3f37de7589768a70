"""The files in zip and tar archives, which are indexed once and never unpacked."""

import errno
import io
import lzma
import mmap
import os
import posixpath
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from vca_gen.data.labels.layouts import below_top, top_folders
from vca_gen.data.sources.listing import composed, is_visible
from vca_gen.data.sources.members import Members
from vca_gen.runtime.errors import UserError, first_line
from vca_gen.runtime.progress import progress
from vca_gen.runtime.storage.file_digests import remembered
from vca_gen.runtime.storage.fingerprints import digest_bytes

# Far above any image within the limit on pixels.
MOST_MEMBER_BYTES = 2**30
COMPRESSED_TAR = re.compile(r"(.*)\.(tgz|tar\.(gz|bz2|xz|zst))", re.I)
Entry = tuple[str, int, int, int, bytes]


def _checked_size(name: str, size: int) -> int:
    if size > MOST_MEMBER_BYTES:
        raise ValueError(f"{name} is past the limit of {MOST_MEMBER_BYTES // 2**30} GiB for one file")
    return size


def _tar_entries(file: IO[bytes], start: int, end: int, prefix: str = "") -> Iterator[Entry]:
    """Yields each file's name, offset, length, compression method (0) and content. A nested tar acts as a folder."""
    file.seek(start)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            name = prefix + posixpath.normpath(member.name)
            if member.offset_data + member.size > end:
                raise EOFError(f"it ends in the middle of {name}")
            if member.islnk() or member.issym():
                raise ValueError(f"{name} is a link. Pack it with tar --dereference --hard-dereference")
            if member.isfile() and name.endswith(".tar") and is_visible(name):
                yield from _tar_entries(file, member.offset_data, member.offset_data + member.size, f"{name[:-4]}/")
            elif member.isfile():
                file.seek(member.offset_data)
                yield name, member.offset_data, member.size, 0, file.read(_checked_size(name, member.size))
        # tarfile takes a cut between two files, or a damaged header, for the end.
        file.seek(archive.offset)
        rest = file.read(min(end - archive.offset, 2**20))
        if len(rest) < 512 or any(rest) or end - archive.offset > 2**20:
            raise EOFError("it is cut short, or a header in it is damaged")


def _open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Opens a zip, reading its names as UTF-8 if they are valid, or else in the format's default encoding.

    macOS and Linux write UTF-8 names without the flag that says so.
    """
    try:
        return zipfile.ZipFile(file, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(file)


def _zip_entries(file: IO[bytes]) -> Iterator[Entry]:
    with _open_zip(file) as archive:
        for member in archive.infolist():
            if member.is_dir():
                continue
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{member.filename} is neither stored nor deflated")
            _checked_size(member.filename, member.file_size)
            content = archive.read(member)
            file.seek(member.header_offset + 26)  # The lengths of the local header's name and extra field.
            offset = member.header_offset + 30 + int(np.frombuffer(file.read(4), "<u2").sum())
            yield member.filename.replace("\\", "/"), offset, member.compress_size, member.compress_type, content


def _index(path: Path, decompressed: IO[bytes] | None = None) -> dict[str, np.ndarray]:
    """Indexes each file's position and digest in one pass. `decompressed` is the plain copy of a compressed tar."""
    names, rows = [], []
    try:
        with nullcontext(decompressed) if decompressed else path.open("rb") as file:
            is_zip = path.suffix.lower() == ".zip"
            entries = _zip_entries(file) if is_zip else _tar_entries(file, 0, os.fstat(file.fileno()).st_size)
            for name, *place, member in progress(entries, desc=f"indexing {path.name}", unit=" files"):
                if is_visible(name):
                    names.append(name)
                    rows.append((*place, digest_bytes(member)))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}. Download or pack it again.") from None
    joined = np.frombuffer(os.fsencode("\0".join(names)), np.uint8)
    return {"names": joined, "rows": np.array(rows, np.int64).reshape(-1, 4)}


def archive_stem(path: Path) -> str:
    match = COMPRESSED_TAR.fullmatch(path.name)
    return match[1] if match else path.stem


def _decompressed(path: Path) -> IO[bytes]:
    """Decompresses a tar to a nameless temporary file, which the system frees however this process ends."""
    plain = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    try:
        with (
            tarfile.open(path) as archive,
            progress(desc=f"decompressing {path.name}", unit=" MiB") as bar,
        ):
            stream: Any = archive.fileobj
            stream.seek(0)
            while block := stream.read(2**20):
                plain.write(block)
                bar.update()
        plain.flush()
    except (tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError) as error:
        mend = "Download it again, or decompress it to a .tar"
        if getattr(error, "errno", None) == errno.ENOSPC:
            mend = f"It is decompressed in {tempfile.gettempdir()}. Set TMPDIR to a larger disk"
        raise UserError(f"{path} cannot be read: {first_line(error).rstrip(':')}. {mend}.") from None
    return plain


class ArchiveMembers(Members):
    """The files in zip or tar archives, read without unpacking.

    With several archives, each acts as a folder of its name. A top folder that holds everything is left out.
    """

    def __init__(self, root: Path, archives: Sequence[Path]) -> None:
        self.root, self._archives = root, archives
        self._decompressed: dict[int, mmap.mmap] = {}
        names, rows = [], []
        for number, path in enumerate(progress(archives, desc="opening archives")):
            if COMPRESSED_TAR.fullmatch(path.name):
                with _decompressed(path) as plain:
                    index = _index(path, plain)
                    self._decompressed[number] = mmap.mmap(plain.fileno(), 0, access=mmap.ACCESS_READ)
            else:
                index = remembered(path, _index, kind="members")
            own = os.fsdecode(index["names"].tobytes()).split("\0")[: len(index["rows"])]
            names += [f"{archive_stem(path)}/{name}" for name in own] if len(archives) > 1 else own
            rows.append(np.column_stack([np.full(len(own), number), index["rows"]]))
        self.tops_are_archives = len(archives) > 1
        while all("/" in name for name in names) and len(top_folders(names)) == 1:
            names = below_top(names)
        self._rows, self._places = np.concatenate(rows), {name: place for place, name in enumerate(names)}
        if len(self._places) < len(names):
            twice = next(name for place, name in enumerate(names) if self._places[name] != place)
            raise UserError(f"{root} holds {twice} twice. Pack it again, with each name once.")
        self.names = sorted(names, key=lambda name: composed(name).replace("/", "\0"))

    def open(self, name: str) -> IO[bytes]:
        """Reads a file into memory by its offset, so that threads and forked workers share no position."""
        archive, offset, length, method, _ = self._rows[self._places[name]].tolist()
        if archive in self._decompressed:
            content = self._decompressed[archive][offset : offset + length]
        else:
            with self._archives[archive].open("rb") as file:
                file.seek(offset)
                content = file.read(length)
        return io.BytesIO(zlib.decompress(content, -zlib.MAX_WBITS) if method else content)

    def digests(self, names: Sequence[str]) -> np.ndarray:
        return self._rows[[self._places[name] for name in names], 4]
