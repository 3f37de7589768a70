"""The original SiT sampler's --sampling-method, which sample and evaluate accept."""

from vca_gen.runtime.errors import UserError
from vca_gen.runtime.settings.base import Settings, as_list
from vca_gen.runtime.settings.resolver import Layers, Origin


class OriginalFlags(Settings):
    """The original SiT sampler's --sampling-method flag, which `with_sampler` turns into --sampler."""

    sampling_method: str | None = None
    """SiT's name for the solver: dopri5, euler or heun for the ODE, and Euler or Heun for the SDE."""


def with_sampler(layers: Layers) -> Layers:
    """Folds --sampling-method into --sampler. As in SiT, a capital letter marks the SDE's solvers."""
    values = layers.values
    method = values.get("sampling_method")
    if method is None:
        return layers
    sampler = " ".join(map(str, as_list(values.get("sampler") or []))).lower()
    if sampler.startswith("sde") or (not sampler and method in ("Euler", "Heun")):
        choices = {"euler": "sde", "heun": "sde_heun"}
    else:
        choices = {"euler": "euler", "heun": "heun", "dopri5": "dopri5"}
    chosen = choices.get(method.lower())
    if chosen is None:
        raise UserError(f"--sampling-method cannot be '{method}' here. Use {', '.join(choices)}.")
    if sampler not in ("", "sde", chosen):
        raise UserError(f"--sampling-method {method} contradicts --sampler {sampler}. Give only one.")
    return layers.without(["sampling_method"]).add(Origin.TYPED, {"sampler": chosen})
