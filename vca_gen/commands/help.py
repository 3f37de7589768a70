"""What the command line says of each verb: its summary, the headings of its flags, and hints. It needs no torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Help(NamedTuple):
    """How one verb is typed and explained."""

    summary: str
    positional: str | None = None
    """The setting that may be given without its flag."""
    groups: Mapping[str, str] = {}
    """For each heading of the help, its settings' names with spaces between."""
    hints: Mapping[str, str] = {}
    """Advice for each argument of the original scripts that this verb lacks."""
    aliases: Mapping[str, Sequence[str]] = {}
    """The original scripts' flags for a setting."""
    decided: Mapping[str, str] = {}
    """For each setting that the plan or the model decides where it is left out: how. {} stands for its default."""


def _each(names: str, words: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), words)


_FROM_THE_PICTURES = {"image_size": "the pictures' own, up to 256", "vae": "ema, or none for pictures under 128 px"}
_PLANNED = (
    _each("model model_options max_steps image_size vae", "planned")
    | {"epochs": "the plan sets --max-steps"}
    | _each(
        "channels global_batch_size micro_batch_size optimizer lr lr_by_width betas max_grad_norm warmup_steps "
        "lr_schedule min_lr_ratio logit_mean early_head activation_checkpointing balance_classes "
        "time_sampling prediction augment val_share encode keep_best features score_every score_samples preview_steps "
        "sample_every val_every val_samples log_every",
        "planned, or {} in a run with no plan",
    )
    | {"cfg_scale": "planned, or the model's own in a run with no plan"}
)
_FROM_THE_MODEL = _each(
    "path_type prediction loss_weight noise_scale time_shift cfg_channels guidance_interval internal_guidance "
    "condition_scale guidance eta atol rtol diffusion_form diffusion_norm last_step last_step_size",
    "the model's own, or else {}",
) | {"num_sampling_steps": "the model's own, or else 25 for the default sampler and 250 for another"}
_COMPARED = _PLANNED | _each("num_fid_samples", "planned, or {} in a comparison with no plan")
_EVALUATED = _FROM_THE_MODEL | {
    "num_sampling_steps": "the model's own, or else 250",
    "features": "the run's own where there is no --ref, or else inception",
    "out": "result.json, in the run's folder where there is one",
}


ALIASES = {"batch_size": ["--per-proc-batch-size"], "seed": ["--global-seed"]}
HINTS = {
    "ODE": "Use --sampler heun, euler or dopri5 in its place.",
    "SDE": "Use --sampler sde or sde_heun in its place.",
    "--reverse": "Integrating from data to noise is not supported.",
    "--likelihood": "Likelihoods are not supported.",
    "--tf32": "Use --precision tf32.",
    "--no-tf32": "Use --precision fp32.",
}
DRAWING_GROUPS = {
    "The sampler": "sampler num_sampling_steps weights ema_width guide time_shift vae cfg_channels guidance_interval "
    "internal_guidance condition_scale guidance guidance_options sampler_options",
    "Single samplers' options": "eta clip_denoised atol rtol diffusion_form diffusion_norm last_step last_step_size "
    "sample_eps sampling_method",
    "Speed and memory": "batch_size precision vae_precision compile backend cuda_graph",
    "For a file that cannot describe itself": "family model num_heads num_classes image_size attention "
    "attention_options model_options latent_stats source_config ignore_settings "
    "path_type prediction loss_weight noise_scale train_eps",
}
_TRAIN_GROUPS = {
    "Most runs need only these": "data_path run_dir max_minutes dry_run config model max_steps epochs "
    "global_batch_size image_size vae",
    "Planning and stopping": "auto keep_best patience encode augment balance_classes",
    "The model": "attention attention_options model_options backbone backbone_options "
    "init_from trainable fit_steps distil source_samples drop_conditions resize family num_heads latent_stats",
    "Reading the data": "exclude labels label_column image_column split channels flip exif_rotate colour_profiles "
    "white_level skip_broken literal_labels num_workers decode_workers vae_precision num_classes cache_source "
    "normalise_latents",
    "Shapes and conditions": "buckets condition_images condition_columns conditions condition_options "
    "condition_white_level condition_orientation condition_dropout val_condition_images",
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
_TO_RESUME = "To resume a run, give its folder as --run-dir. To start from other weights, use --init-from."
_SAMPLE_GROUPS = {
    "Most grids need only these": "ckpt class_labels per_class cfg_scale seed out",
    "The pictures": "walk columns captions gap sample_dir class_folders fill_to image_size",
    "Conditions": "condition_image condition",
    "Editing a picture": "image strength mask",
} | DRAWING_GROUPS
_EVALUATE_GROUPS = {
    "Most scores need only these": "ckpt samples ref config features num_fid_samples out",
    "Further metrics": "ref_val ref_val_split by_class ref_labels memorisation memorisation_split",
    "The protocol, and sweeps": "cfg_scale seed labels all_checkpoints inception_score_order condition_cache "
    "drop_conditions",
    "Images in and out": "sample_dir save_npz image_size exif_rotate white_level skip_broken split image_column "
    "label_column literal_labels exclude colour_profiles",
    "The feature extractors": "inception_weights dinov2_model features_options",
} | DRAWING_GROUPS
_EXPORT_GROUPS = {
    "Most exports need only these": "ckpt out layout license push_to_hub private cfg_scale"
} | DRAWING_GROUPS
HELP = {
    "train": Help(
        "Train DiT or SiT, or resume a run. A new run is planned from its data and its machine, unless it has both a "
        "model and a length. --dry-run prints the plan.",
        groups=_TRAIN_GROUPS,
        hints={"--ckpt": _TO_RESUME, "--resume": _TO_RESUME},
        decided=_PLANNED,
    ),
    "sample": Help("Draw a captioned grid by class.", "ckpt", _SAMPLE_GROUPS, HINTS, ALIASES, _FROM_THE_MODEL),
    "evaluate": Help(
        "Compute FID and the rest of ADM's suite, or another Fréchet distance.",
        None,
        _EVALUATE_GROUPS,
        HINTS,
        ALIASES,
        _EVALUATED,
    ),
    "demo": Help("Train a tiny model on handwritten digits, then draw and score it."),
    "dataset": Help("Write the digits or Fashion-MNIST as class folders.", "name"),
    "encode": Help("Turn an image folder into a latent cache.", "data_path", decided=_FROM_THE_PICTURES),
    "download": Help("Fetch the VAE, teacher, extractor and reference that configs need, for nodes with no network."),
    "stats": Help("Compute the reference statistics of an image folder.", "data_path"),
    "export": Help(
        "Write a model's EMA weights as a folder for use elsewhere.", "ckpt", _EXPORT_GROUPS, decided=_FROM_THE_MODEL
    ),
    "convert": Help(
        "Turn an original DiT or SiT file, or a diffusers folder, into our format.",
        "ckpt",
        _EXPORT_GROUPS,
        decided=_FROM_THE_MODEL,
    ),
    "compare": Help("Train and score several attentions under the same conditions.", decided=_COMPARED),
    "report": Help(
        "Write results and runs as one table, in Markdown, CSV or LaTeX, and their curves as a PDF.", "results"
    ),
    "inspect": Help(
        "Count a model's parameters and multiply-adds, and draw its contrast maps.", "ckpt", decided=_FROM_THE_MODEL
    ),
    "bench": Help("Time the mixer, a training step and a sampling step."),
    "doctor": Help(
        "Try compilation, the kernels and the CUDA graph on this machine, and print a report.",
        groups={"Most checks need only these": "config model global_batch_size processes batch_size jobs data_path"},
    ),
    "configs": Help("List the shipped configs, or show one.", "name"),
}
