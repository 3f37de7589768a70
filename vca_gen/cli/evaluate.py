"""vca-gen evaluate"""

from collections.abc import Sequence

from vca_gen.cli.original_flags import ALIASES, DRAWING_GROUPS, HINTS, OriginalFlags, with_sampler
from vca_gen.cli.parsing import read_settings
from vca_gen.evaluation.config import EvaluateConfig
from vca_gen.evaluation.evaluate import evaluate
from vca_gen.evaluation.report import describe
from vca_gen.runtime.processes import current_processes

_GROUPS = {
    "Most scores need only these": "ckpt samples ref config features num_fid_samples out",
    "Further metrics": "ref_val ref_val_split by_class ref_labels memorisation memorisation_split",
    "The protocol, and sweeps": "cfg_scale seed labels all_checkpoints inception_score_order condition_cache",
    "Images in and out": "sample_dir save_npz image_size exif_rotate skip_broken split image_column label_column",
    "The feature extractors": "inception_weights dinov2_model features_options",
} | DRAWING_GROUPS


class _Flags(EvaluateConfig, OriginalFlags):
    """The flags of `vca-gen evaluate`: its settings, and the original SiT sampler's --sampling-method."""


def run(summary: str, arguments: Sequence[str]) -> None:
    values = read_settings("evaluate", summary, _Flags, arguments, aliases=ALIASES, hints=HINTS, groups=_GROUPS)
    config = _Flags.parse(with_sampler(values))
    result = evaluate(config)
    if current_processes().is_main:
        written = [
            config.out,
            *[config.plot] * ("sweep" in result),
            *[config.closest_pairs] * bool(config.memorisation),
        ]
        print(describe(result), f"Wrote {' and '.join(map(str, written))}", sep="\n")
