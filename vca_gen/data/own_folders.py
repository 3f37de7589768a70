"""Recognises folders that vca-gen wrote, whose previews, plots and samples must never be taken for data."""

from pathlib import Path

RUN_CONFIG = "config.yaml"
RUN_HEADING = "# Written by vca-gen at each start. Edits count only when you pass this file as --config.\n"
# Format version 1 marked a folder of evaluate's samples with this file. Now each sample carries a tag.
SAMPLES_MARK = ".vca-gen-samples"


def is_run_folder(folder: Path) -> bool:
    return (folder / RUN_CONFIG).is_file() and (folder / RUN_CONFIG).read_bytes().startswith(RUN_HEADING[:20].encode())
