"""Whether a comparison's run has diverged. The answer is the same however often the comparison is continued."""

from pathlib import Path

from vca_gen.runtime.errors import Diverged
from vca_gen.runtime.processes import current_processes
from vca_gen.runtime.settings.resolver import Layers
from vca_gen.runtime.storage.files import read_json_object, write_json
from vca_gen.runtime.storage.fingerprints import digest_of
from vca_gen.training.config import RunConfig, TrainConfig
from vca_gen.training.tracking import read_metrics
from vca_gen.training.train import run_training
from vca_gen.weights.loading import run_checkpoints
from vca_gen.weights.native import read_group, read_header

_RECORD = "diverged.json"


def _ends_on_a_skipped_step(run: Path) -> bool:
    """Whether the run's last step had a non-finite gradient. A routine overflow, which a smaller fp16 loss scale would
    fix, does not count."""
    lines, last = read_metrics(run), run_checkpoints(run)[-1]
    if not lines or lines[-1]["grad_norm"] is not None:
        return False
    return float(read_group(last, read_header(last), "guard").get("loss_scale", 1)) <= 1


def train_unless_diverged(settings: Layers, run: Path) -> None:
    """Trains the run, or raises Diverged if it diverges now or did so earlier under the same settings. That is
    saved, since a resumed run would otherwise skip its way to the end with a finite EMA."""
    on_main, path = current_processes().on_main, run / _RECORD
    asked = digest_of(TrainConfig.resolve(settings).to_store(RunConfig.model_fields))
    earlier = on_main(lambda: read_json_object(path) if path.exists() else {})
    if earlier.get("settings") == asked:
        raise Diverged(f"{earlier['reason']} To try it again as it is, delete {path}.")
    try:
        run_training(settings)
        if on_main(lambda: _ends_on_a_skipped_step(run)):
            raise Diverged("The run ended on a step whose loss or gradient was not finite.")
    except Diverged as error:
        record = {"settings": asked, "reason": str(error)}
        on_main(lambda: write_json(path, record))
        raise
    on_main(lambda: path.unlink(missing_ok=True))
