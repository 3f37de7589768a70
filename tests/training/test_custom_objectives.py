"""A replaced objective, optimiser, average or block keeps what the built-in ones promise."""

from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    cli,
    final_state,
    in_own_process,
    logged,
    nano,
    refusal,
    same_bits,
    train,
    train_arguments,
)
from safetensors.torch import load_file

import vca_gen
from vca_gen import FlowConfig, FlowObjective
from vca_gen.runtime.plugins import load_plugin
from vca_gen.runtime.selfcheck.speedups import Speedups
from vca_gen.training.averages import MovingAverage
from vca_gen.training.loss import Loss, RecipeConfig
from vca_gen.training.optimizers import OptimizationConfig
from vca_gen.training.recipes.loss_plan import LossPlan
from vca_gen.training.step import SpeedConfig, TrainStep

EXAMPLE = ROOT / "docs" / "examples" / "weighted_objective.py"
WEIGHTED = ["--plugin", EXAMPLE, "--objective", "weighted", "--objective-options", "bins=2", "--log-every", 2]
JITTERED = """
import torch, vca_gen

@vca_gen.register_objective("jittered")
class Jittered(vca_gen.FlowObjective):
    def __init__(self, site, options):
        super().__init__(site.flow)
        self.head = torch.nn.Linear(site.width, 1)

    def draw(self, size, generator, step):
        return {"target": torch.randn(size, generator=generator) + step}

    def forward(self, model, batch):
        x = self.noised(batch.data, batch.noise, batch.t)
        output, stream = model(x, batch.t, batch.labels, hidden=1)
        again = model(x, batch.t, batch.labels * 0)
        side = (self.head(stream).mean((1, 2)) - batch.extras["target"]).square()
        return {"loss": self.loss((output + again) / 2, batch.data, batch.noise, batch.t) + side, "side": side}
"""


@pytest.mark.slow
def test_the_example_objective_trains_logs_resumes_and_stays_out_of_exports(data, capsys):
    for name, steps in (("whole", 6), ("split", 3), ("split", 6)):
        run = train(data, Path(name), *WEIGHTED, "--max-steps", steps)
    assert same_bits(final_state(run), final_state(Path("whole")))
    assert logged(run, "loss_plain") == logged(Path("whole"), "loss_plain") != logged(run)
    assert final_state(run)["objective.log_difficulty.weight"].all()
    assert "objective_options was" in refusal(
        capsys, *train_arguments(data, run, *WEIGHTED, "--objective-options", "bins=3")
    )
    cli("export", run, "--out", "exported")
    assert not [name for name in load_file("exported/model.safetensors") if "objective" in name]
    assert vca_gen.Pipeline.from_pretrained("exported").card.objective == "weighted"
    assert "cannot train a DiT" in refusal(capsys, *train_arguments(data, "dit", *WEIGHTED, model="DiT-Nano/4"))


@pytest.mark.slow
def test_an_objective_s_draws_and_parameters_are_the_same_on_two_ranks_and_in_a_graph(data, monkeypatch):
    import replayed_step

    Path("jittered.py").write_text(JITTERED)
    flags = [
        "--plugin",
        "jittered.py",
        "--objective",
        "jittered",
        "--max-steps",
        4,
        "--log-every",
        1,
        "--attention",
        "hydra",
    ]
    one = train(data, Path("one"), *flags)
    in_own_process(*train_arguments(data, "two", *flags, "--micro-batch-size", 3), ranks=2)
    replayed_step.install(monkeypatch.setattr)
    for other in (Path("two"), train(data, Path("replayed"), *flags)):
        for key in ("loss", "loss_side", "grad_norm"):
            assert torch.allclose(torch.tensor(logged(other, key)), torch.tensor(logged(one, key)), rtol=1e-4)


def test_the_held_out_loss_is_the_plain_one_under_any_objective(data, sit_run):
    Path("jittered.py").write_text(JITTERED)
    flags = ["--init-from", sit_run, "--lr", 1e-30, "--max-steps", 1, "--val-path", data]
    plain, other = (
        train(data, Path("a"), *flags),
        train(data, Path("b"), *flags, "--plugin", "jittered.py", "--objective", "jittered"),
    )
    assert logged(plain, "val_loss") == logged(other, "val_loss") and logged(plain) != logged(other)


@vca_gen.register_objective("own-names")
class OwnNames(vca_gen.FlowObjective):
    """Its extras have names that recipes might use."""

    def __init__(self, site, options):
        super().__init__(site.flow)
        self.gain = torch.nn.Parameter(torch.ones(1))

    def draw(self, size, generator, step):
        return {"route": torch.zeros(size)}

    def wants_images(self, step):
        return True

    def extras_from_images(self, images, step):
        return {"pixels": images / 255}

    def forward(self, model, batch):
        return super().forward(model, batch) | {"t": batch.t, "light": batch.extras["pixels"].mean((1, 2, 3))}


def test_the_run_s_time_shift_applies_under_any_objective_and_names_its_parameters(data):
    flags = ["--objective", "own-names", "--max-steps", 1]
    plain, shifted = train(data, Path("plain"), *flags), train(data, Path("shifted"), *flags, "--time-shift", 3)
    assert logged(shifted, "loss_t")[0][1] < logged(plain, "loss_t")[0][1]
    assert "objective.gain" in final_state(plain) and "objective.gain" in final_state(shifted)


def test_an_objective_s_extras_are_apart_from_alignment_s(data, teacher):
    flags = ["--objective", "own-names", "--align-teacher", teacher, "--align-until", 1, "--log-every", 1]
    run = train(data, Path("run"), *flags, "--max-steps", 2)
    assert [loss != 0 for _, loss in logged(run, "loss_align")] == [True, False]
    assert all(light <= 1 for _, light in logged(run, "loss_light"))


def test_a_definition_may_be_registered_again_but_not_over_another():
    for _ in range(2):
        exec(JITTERED, {"__name__": "__main__"})
    assert "jittered" in vca_gen.list_objectives()
    Path("copy.py").write_text(JITTERED)
    with pytest.raises(vca_gen.UserError, match="already registered"):
        load_plugin("copy.py")
    for register, name in ((vca_gen.register_objective, "flow"), (vca_gen.register_attention, "vca")):
        with pytest.raises(vca_gen.UserError, match="already registered"):
            register(name)(lambda site, options: None)


@vca_gen.register_optimizer("momentum")
class Momentum(vca_gen.Optimizer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.speeds = {name: torch.zeros_like(each) for name, each in self.parameters.items()}

    def state(self):
        return self.speeds

    def update(self):
        for name, parameter in self.parameters.items():
            parameter -= self.lr * self.speeds[name].mul_(0.9).add_(parameter.grad)


def test_any_optimiser_is_clipped_and_guarded():
    ours, theirs, objective = nano("SiT-Nano/4"), nano("SiT-Nano/4"), vca_gen.FlowObjective()
    recipe = OptimizationConfig(global_batch_size=2, lr=0.1, optimizer="momentum", max_grad_norm=0.5)
    trainer = TrainStep(ours, Loss(objective, [], RecipeConfig(), ours.config), recipe, SpeedConfig(), Speedups())
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    for step in range(4):
        batch = objective.batch(torch.randn(2, 4, 8, 8) * (torch.nan if step == 1 else 1), torch.arange(2))
        trainer(step, batch)
        if step != 1:
            optimizer.zero_grad()
            objective(theirs, batch)["loss"].mean().backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            optimizer.step()
    assert all(torch.allclose(*pair, atol=1e-5) for pair in zip(ours.parameters(), theirs.parameters(), strict=True))


def test_a_second_average_does_not_freeze_the_first():
    model = nano()
    averages = {share: MovingAverage(model, lambda _, share=share: 1 - share, compiled=False) for share in (0.5, 0.25)}
    before = model.final_layer.linear.bias.clone()
    model.final_layer.linear.bias.data += 1
    for share, average in averages.items():
        average.prepare(0)
        average.update(torch.tensor(True))
        assert torch.allclose(average.current().final_layer.linear.bias, before + share)


def test_model_options_are_trained_resumed_and_inherited(data, capsys):
    options = ["--model-options", "depth=2", "width=48", "heads=3"]
    run = train(data, Path("run"), *options, "--max-steps", 1)
    cli("train", "--config", run / "config.yaml", "--run-dir", run, "--max-steps", 2)
    assert "model_options was" in refusal(capsys, *train_arguments(data, run, *options, "heads=2"))
    cli(
        "train",
        "--init-from",
        run,
        "--data-path",
        data,
        "--run-dir",
        "tuned",
        "--max-steps",
        1,
        "--global-batch-size",
        2,
        "--sample-every",
        0,
    )
    config = vca_gen.load_model("tuned").config
    assert (config.depth, config.width, config.num_heads) == (2, 48, 3)
    assert "Did you mean 'depth'" in refusal(capsys, *train_arguments(data, "new", "--model-options", "dept=2"))


@pytest.mark.parametrize("detaches", [False, True])
@pytest.mark.slow
def test_a_recipe_acts_on_the_call_that_is_trained(data, teacher, detaches):
    @vca_gen.register_objective("peeks")
    class Peeks(FlowObjective):
        def __init__(self, site, _options):
            super().__init__(site.flow)

        def forward(self, model, batch):
            with torch.set_grad_enabled(detaches):
                model(batch.noise, batch.t, batch.labels).detach()
            return super().forward(model, batch)

    flags = ["--cosine-weight", 1, "--align-teacher", teacher, "--max-steps", 2]
    peeking, plain = train(data, Path("peeking"), *flags, "--objective", "peeks"), train(data, Path("plain"), *flags)
    assert same_bits(final_state(peeking), final_state(plain))


def test_the_time_shift_is_applied_once_in_one_s_own_loop_and_in_a_plan():
    flow, data = FlowConfig(time_shift=3), torch.zeros(20_000, 1, 1, 1)
    own = FlowObjective(flow).batch(data, torch.zeros(len(data)), torch.Generator().manual_seed(0)).t
    planned = LossPlan(flow=flow).build(nano("SiT-Nano/2").config, 0).times(torch.linspace(0, 1, len(data)))
    for times in (own, planned):
        assert times.mean() == pytest.approx(0.324, abs=0.006)
