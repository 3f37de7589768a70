"""A latent cache with buckets: a list of their sizes, and an ordinary cache for each in a folder of that name."""

from pathlib import Path

from vca_gen.data.buckets import Buckets
from vca_gen.data.caches.latent_cache import BUCKET_LIST, FORMAT_VERSION, MANIFEST, LatentCache
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.files import read_json_object, require_known_version, with_checksum, write_json
from vca_gen.runtime.image_size import ImageSize
from vca_gen.runtime.tensor_files import DamagedFile

_MEND = "Run the same vca-gen encode command to finish it."


def bucket_folder(folder: Path, size: ImageSize) -> Path:
    return folder / f"bucket-{size}"


def write_bucket_list(folder: Path, budget: ImageSize, sizes: list[ImageSize]) -> None:
    """Claims `folder` for those buckets, or raises if it holds anything else."""
    own = {folder / BUCKET_LIST, *(bucket_folder(folder, size) for size in sizes)}
    if others := sorted(set(folder.glob("[!.]*")) - own):
        raise UserError(f"{folder} holds {others[0].name}, which is none of these buckets. Choose another --out.")
    content = {"format_version": FORMAT_VERSION, "image_size": budget, "bucket_sizes": sizes}
    write_json(folder / BUCKET_LIST, with_checksum(content))


def open_bucket_cache(folder: Path) -> Buckets:
    content = read_json_object(folder / BUCKET_LIST)
    if with_checksum(content) != content:
        raise DamagedFile(f"{folder / BUCKET_LIST} is damaged: it fails its checksum. {_MEND}")
    require_known_version(content["format_version"], FORMAT_VERSION, folder / BUCKET_LIST)
    folders = [bucket_folder(folder, size) for size in content["bucket_sizes"]]
    if not all((each / MANIFEST).is_file() for each in folders):
        raise UserError(f"{folder} is an unfinished latent cache. {_MEND}")
    return Buckets([LatentCache(each) for each in folders], content["image_size"])
