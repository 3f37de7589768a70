"""Refuses a set that has a part which is no example of its class, and names the --exclude that leaves it out."""

from collections.abc import Iterator
from typing import NoReturn

from vca_gen.data.labels.decision import TOP_FOLDERS, is_label_file
from vca_gen.data.labels.layouts import shared_folder
from vca_gen.data.sources.base import ImageSource, matched_by
from vca_gen.data.sources.folder import ImageFolder
from vca_gen.data.survey.derived import DerivedParts
from vca_gen.data.survey.parts import MOST_PARTS, Inventory, Part, excluding
from vca_gen.data.survey.splits import held_out_patterns
from vca_gen.data.survey.strays import StrayFolders, placeholders
from vca_gen.runtime.errors import UserError


def _findings(files: Inventory, knows_classes: bool) -> Iterator[tuple[Part, str]]:
    """Each part that holds no examples, with the reason. It is then left out of later comparisons, so that an original
    is never blamed along with its copy."""
    derived = DerivedParts(files)
    for part in files.parts_within_classes():
        if derived.is_left_out[part.indices].mean() <= 0.5 and derived.finding(part):
            # The pattern may match more than the part, and all that it would leave out must be judged.
            matched = part._replace(indices=matched_by(part.pattern, files.paths))
            if matched.indices and (finding := derived.finding(matched)):
                derived.is_left_out[matched.indices] = True
                yield matched, finding
    # A top folder may be a class of drawings, and a job that reads no classes has no flag to say so.
    if not (knows_classes and (classes := files.classes())):
        return
    strays = StrayFolders(files)
    for part in classes:
        if derived.is_left_out[part.indices].mean() <= 0.5 and (
            finding := strays.finding(part) or derived.finding(part)
        ):
            derived.is_left_out[part.indices] = True
            yield part, finding


def require_only_examples(source: ImageSource, labels: str | None, knows_classes: bool = True) -> None:
    """Raises if a folder or an archive has a part that is no example. `labels` is the value of --labels, which can
    vouch for every file. A table that was found unasked vouches for all but held-out ones."""
    if not isinstance(source, ImageFolder) or source.is_imagenet or is_label_file(labels):
        return
    if str(labels).lower() == TOP_FOLDERS:
        return
    wrapper = shared_folder(source.files)
    paths = [name[len(wrapper) :] for name in source.files]

    def refuse(finding: str, mend: str) -> NoReturn:
        message = f"In {source.root}, {finding}. {mend}."
        if knows_classes and source.by_folders:
            inner = f"give {source.root / wrapper} and " if wrapper else ""
            message += f" To take every file as an example, {inner}pass --labels folders."
        elif knows_classes:
            message += " To take every file as an example, name the label file with --labels."
        raise UserError(message)

    if (source.by_folders or not source.config.split) and (patterns := held_out_patterns(paths)):
        finding = f"{patterns[0]} names pictures that are held out from training"
        refuse(finding, f"Leave those out with {excluding(patterns[:MOST_PARTS])}")
    if not source.by_folders:
        return
    files = Inventory(source, paths)
    if found := list(_findings(files, knows_classes)):
        said = [f"{len(part.indices):,} file(s) such as {source.files[part.indices[0]]} {why}" for part, why in found]
        refuse("; ".join(said[:3]), f"Leave those out with {excluding([part.pattern for part, _ in found])}")
    if knows_classes and (copies := placeholders(files)):
        finding = f"{len(copies):,} files such as {source.files[copies[0]]} are one and the same flat picture"
        refuse(finding, "Delete them, if they only stand in for missing ones")
