"""The evaluation of a comparison's run, which is kept in the run's result.json."""

import logging
from contextlib import suppress
from pathlib import Path

from vca_gen.commands.comparison.entries import CompareConfig
from vca_gen.data.sources.base import ReadConfig
from vca_gen.diffusion.sampling import SamplerConfig
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import run_evaluation
from vca_gen.evaluation.generated_set import is_even
from vca_gen.evaluation.metrics.features import FeatureConfig
from vca_gen.evaluation.results import Result
from vca_gen.runtime.errors import UserError
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.storage.files import read_json_object, write_json
from vca_gen.runtime.storage.fingerprints import sha256_of, with_checksum
from vca_gen.runtime.storage.outputs import is_own
from vca_gen.weights.card import ModelCard
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_header

log = logging.getLogger(__name__)
_RESULT = "result.json"


def saved_score(run: Path) -> Result:
    """The run's saved score, or {} if the file is missing or damaged."""
    with suppress(UserError, FileNotFoundError):
        result = read_json_object(run / _RESULT)
        if with_checksum(result) == result:
            return result
    return {}


def _move_aside_if_damaged(path: Path) -> None:
    if path.exists() and not is_own(path, "result"):
        log.warning("Keeping the damaged file as %s", path.rename(f"{path}.damaged"))


def _evaluation_of(checkpoint: Path, config: CompareConfig, out: Path) -> EvaluateConfig:
    card = ModelCard.parse(read_header(checkpoint)["card"])
    settings = config.sampling(card).to_store(SamplerConfig.model_fields)
    settings |= config.part(FeatureConfig) | config.reading().part(ReadConfig)
    settings |= config.model_dump(include={"num_fid_samples", "batch_size", "precision", "backend"})
    settings |= {"ckpt": checkpoint, "ref": config.reference, "out": out}
    settings["labels"] = "balanced" if is_even(card.examples_by_class()) else "data"
    if card.model.conditions and config.condition_cache:
        settings |= {"condition_cache": config.condition_cache, "labels": "random"}
    settings |= {"drop_conditions": config.drop_conditions, "cfg_scale": card.fixed_guidance or 1}
    return EvaluateConfig.derived(settings)  # They were checked before the runs began.


def score_run(run: Path, config: CompareConfig) -> Result:
    """Evaluates the run's last checkpoint, unless its saved score is of the same weights under the same settings."""
    checkpoint, out, on_main = run_checkpoints(run)[-1], run / _RESULT, current_processes().on_main
    evaluation = _evaluation_of(checkpoint, config, out)
    asked = evaluation.model_dump(mode="json", exclude={"out", "batch_size", "backend", "compile", "cuda_graph"})
    # A saved score holds its one reference and extractor as names, and not as lists.
    asked |= {"ref": config.reference, "features": config.features}
    asked["weights_sha256"] = on_main(lambda: sha256_of(checkpoint))
    result = on_main(lambda: saved_score(run))
    if result.get("settings") != asked:
        on_main(lambda: _move_aside_if_damaged(out))
        result = with_checksum(run_evaluation(evaluation, ref_is_held_out=not config.ref) | {"settings": asked})
        on_main(lambda: write_json(out, result))
    return result
