"""vca-gen train"""

from collections.abc import Sequence

from vca_gen.cli.parsing import read_settings
from vca_gen.training.config import TrainConfig
from vca_gen.training.train import train

_HINTS = {"--ckpt": "To resume a run, give its folder as --run-dir. To start from other weights, use --init-from."}
_HINTS["--resume"] = _HINTS["--ckpt"]
GROUPS = {
    "Most runs need only these": "data_path run_dir config model max_steps epochs global_batch_size "
    "image_size vae dry_run",
    "The model": "attention attention_options model_options backbone backbone_options "
    "init_from resize family num_heads latent_stats",
    "Reading the data": "labels label_column image_column split channels flip exif_rotate skip_broken num_workers "
    "decode_workers vae_precision num_classes cache_source normalise_latents",
    "Shapes and conditions": "buckets condition_images condition_columns conditions condition_options "
    "condition_dropout val_condition_images",
    "The optimiser": "lr lr_by_width optimizer lr_schedule warmup_steps decay_steps min_lr_ratio betas weight_decay "
    "max_grad_norm ema_decay ema_warmup global_seed",
    "The loss": "objective objective_options label_dropout path_type prediction loss_weight noise_scale train_eps "
    "sample_eps",
    "Recipes that reach a good FID sooner (--config fast sets several)": "time_sampling logit_mean logit_std "
    "time_shift cosine_weight muon_lr_ratio align_teacher align_weight align_block align_until align_spatial "
    "align_images early_head route route_until posthoc_ema",
    "Saving and resuming": "results_dir ckpt_every save_every_minutes max_skipped_steps allow_changed",
    "Watching the run": "log_every sample_every cfg_scale preview_steps val_path val_labels val_split "
    "val_share val_every val_samples score_ref "
    "score_every score_samples features inception_weights dinov2_model features_options tensorboard wandb",
    "Speed and memory": "precision micro_batch_size activation_checkpointing compile backend cuda_graph",
}


def run(summary: str, arguments: Sequence[str]) -> None:
    train(read_settings("train", summary, TrainConfig, arguments, hints=_HINTS, groups=GROUPS))
