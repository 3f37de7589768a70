"""A run's checkpoints: milestones that stay, and rolling ones that newer saves replace."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from vca_gen.runtime.errors import Diverged, UserError
from vca_gen.runtime.storage.files import remove_partial_files
from vca_gen.weights.card import ModelCard
from vca_gen.weights.native import checkpoints_in, newest_whole, read_group, read_header, step_of, write_weights

log = logging.getLogger(__name__)
# Two, so that a run can fall back on the older one if the newest is damaged.
_NEWEST_KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    """A training checkpoint read into CPU memory: the model card, the run's record, and the tensors by group."""

    path: Path
    card: ModelCard
    training: dict[str, Any]
    groups: dict[str, dict[str, Tensor]]
    origin: str
    caveat: str | None
    """What the file cannot guarantee to a run that resumes from it."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        header = read_header(path)
        groups = {group: read_group(path, header, group) for group in header["crc32"]}
        if not header["training"]:
            raise UserError(f"{path} is an export and holds no training state. Use it with --init-from.")
        return cls(
            path, ModelCard.parse(header["card"]), header["training"], groups, header["origin"], header["caveat"]
        )

    @property
    def step(self) -> int:
        return self.card.step or 0

    @property
    def run_folder(self) -> Path:
        return self.path.parents[1]

    def is_a_copy(self) -> bool:
        """Whether its run also still lies where it was saved. A copy that trains on becomes a model of its own."""
        first_place = Path(self.training.get("folder", self.run_folder)).resolve()
        others = [] if first_place == self.run_folder.resolve() else checkpoints_in(first_place / "checkpoints")
        with suppress(UserError):
            return bool(others) and newest_whole(others, read_header)["origin"] == self.origin
        return False

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        """Copies the saved tensors into those of `state`, then frees them. Copying in place from the CPU means that
        resuming needs no more GPU memory than starting."""
        for group, tensors in state.items():
            for name, tensor in tensors.items():
                # A run that switches to fp16 on resuming has no saved loss scale.
                if group != "guard" or name in self.groups[group]:
                    tensor.copy_(self.groups[group][name])
        self.groups.clear()


class Checkpoints:
    """A run's `checkpoints` folder: finds the newest intact checkpoint, saves new ones and prunes rolling ones."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def newest(self) -> Checkpoint | None:
        if checkpoints_in(self.folder, "pt"):
            raise UserError(f"{self.folder.parent} is a run of the original scripts. Start from it with --init-from.")
        found = checkpoints_in(self.folder)
        return newest_whole(found, Checkpoint.read) if found else None

    def tidy(self, resumed: Checkpoint | None) -> None:
        """Clears half-written files, and moves the damaged checkpoints that were passed over out of the way."""
        remove_partial_files(self.folder)
        if resumed is None:
            return
        found = checkpoints_in(self.folder)
        for path in found[found.index(resumed.path) + 1 :]:
            log.warning("Keeping the damaged file as %s", path.rename(path.with_name(f"{path.name}.damaged")))

    def save(
        self,
        card: ModelCard,
        state: dict[str, dict[str, Tensor]],
        training: dict[str, Any],
        origin: str,
        permanent: bool,
    ) -> Path:
        if not all(tensor.isfinite().all() for tensor in state["raw"].values()):
            raise Diverged(f"The weights at step {card.step} are not finite, so they were not saved. Lower --lr.")
        path = self.folder / f"{card.step:07d}{'' if permanent else '.rolling'}.safetensors"
        write_weights(path, card, state, training, origin=origin)
        found = checkpoints_in(self.folder)
        for old in found:
            replaced = old not in found[-_NEWEST_KEPT:] or step_of(old) == card.step
            if ".rolling" in old.name and old != path and replaced:
                old.unlink()
        return path
