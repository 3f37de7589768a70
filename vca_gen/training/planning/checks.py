"""The refusals and warnings that need a run's whole plan."""

import logging

from vca_gen.diffusion.flow import FlowConfig
from vca_gen.diffusion.flow_map import require_repeatable
from vca_gen.models.building import empty_model
from vca_gen.models.config import TRANSFORMER, ModelConfig
from vca_gen.runtime.errors import UserError
from vca_gen.training.optimizers import freeze_all_but
from vca_gen.training.planning.fine_tuning import (
    require_new_parts_trained,
    require_same_inputs,
    warn_of_other_meaning,
)
from vca_gen.training.planning.plan import Plan

log = logging.getLogger(__name__)


def _check_flow_map(plan: Plan, learned: float) -> None:
    config, start = plan.config, plan.start
    require_repeatable(empty_model(plan.card.model))
    if learned != 1 and not (config.label_dropout > 0 and (start is None or start.card.trained_unconditional)):
        raise UserError("Folding guidance into a flow map needs a model that is trained with --label-dropout above 0.")
    if config.cfg_scale != learned:
        config.refuse_overruled(["cfg_scale"], "on a flow map, which learns the cfg_scale of --objective-options")


def _require_room_for_the_noise(model: ModelConfig, flow: FlowConfig) -> None:
    """Raises where a token is narrower than its patch. It could not carry the patch's noise, so that would stay."""
    values, room = model.noise_and_room
    if model.backbone == TRANSFORMER and values > room and flow.prediction != "data":
        raise UserError(
            f"A patch of {model.name} holds {values} values and a token only {room}, so this model would draw static. "
            "Use a smaller patch or a wider model in --model, or a SiT with --prediction data."
        )


def check_plan(plan: Plan) -> None:
    config, card = plan.config, plan.card
    model = empty_model(card.model)  # A mixer that cannot take an option says so here.
    freeze_all_but(model, config.trainable)
    if not plan.schedule.step:
        _require_room_for_the_noise(card.model, card.flow)
    if not plan.examples.can_flip and config.flip:
        config.refuse_idle(["flip"], "on a cache that holds no mirrored latents")
    if not plan.examples.can_flip and "flip" in config.augment:
        raise UserError("--augment flip needs mirrored latents, and this cache holds none. Use shift and zoom.")
    if not plan.examples.decodes_files(with_images=False):
        config.refuse_idle(["encode"], "on a latent cache")
    if config.keep_best and len(plan.examples) < 2:
        raise UserError("One training picture is too few to score samples by. Add pictures, or pass --no-keep-best.")
    if card.fixed_guidance:
        _check_flow_map(plan, card.fixed_guidance)
    if not card.has_null_class and config.cfg_scale != 1:
        config.warn_of_idle(["cfg_scale"], "on a model that is trained without label dropout")
    if plan.start:
        require_same_inputs(plan.start, config, plan.examples)
        warn_of_other_meaning(plan.start, card, plan.examples)
        if config.trainable:
            require_new_parts_trained(plan.start, model, card, config)
    if len(card.trained_classes()) == 1:
        config.warn_of_idle(["balance_classes"], "on a set of one class")
    if not card.model.conditions:
        config.refuse_idle(["condition_dropout"], "without conditions")
    if config.route and plan.schedule.step < plan.schedule.end <= (config.route_until or 0):
        log.warning(
            "This run ends at step %d and is routed until step %d, so it takes no dense step, and sampling is dense. "
            "Train past that step, or fine-tune with --init-from and --no-route.", plan.schedule.end,
            config.route_until,
        )  # fmt: skip
    if plan.loss.wants_images(plan.schedule.step):
        plan.examples.find_images(config.align_images)
