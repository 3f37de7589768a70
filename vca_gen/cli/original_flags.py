"""What sample and evaluate share: aliases and hints for the original scripts' flags, and the help's headings."""

from typing import Any

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings import Settings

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


class OriginalFlags(Settings):
    """The original SiT sampler's --sampling-method flag, which `with_sampler` turns into --sampler."""

    sampling_method: str | None = None
    """SiT's name for the solver: dopri5, euler or heun for the ODE, and Euler or Heun for the SDE."""


def with_sampler(values: dict[str, Any]) -> dict[str, Any]:
    """Folds --sampling-method into --sampler. As in SiT, a capital letter marks the SDE's solvers."""
    method = values.pop("sampling_method", None)
    if method is None:
        return values
    sampler = str(values.get("sampler") or "").lower()
    stochastic = sampler.startswith("sde") or (not sampler and method in ("Euler", "Heun"))
    choices = (
        {"euler": "sde", "heun": "sde_heun"} if stochastic else {name: name for name in ("euler", "heun", "dopri5")}
    )
    if method.lower() not in choices:
        raise UserError(f"--sampling-method cannot be '{method}' here. Use {', '.join(choices)}.")
    if sampler not in ("", "sde", choices[method.lower()]):
        raise UserError(f"--sampling-method {method} contradicts --sampler {sampler}. Give only one.")
    return values | {"sampler": choices[method.lower()]}
