"""Every sampler, given the exact field of Gaussian data, must return that Gaussian."""

import itertools
import math
import typing

import pytest
import torch

from vca_gen import UserError
from vca_gen.diffusion.ddpm import DiffusionObjective, Schedule, respace
from vca_gen.diffusion.flow import FlowConfig, FlowObjective, path_at
from vca_gen.diffusion.guidance import guided
from vca_gen.diffusion.samplers import DiffusionForm
from vca_gen.diffusion.sampling import SamplerConfig, integrate, solve

MEAN, SPREAD = 0.7, 0.5
FIELDS = list(itertools.product(["linear", "gvp", "vp"], ["velocity", "noise", "score"]))


def coefficients(path, t):
    if path == "vp":
        a = math.exp(-19.9 * (1 - t) ** 2 / 4 - 0.1 * (1 - t) / 2)
        return a, math.sqrt(1 - a * a)
    return (t, 1 - t) if path == "linear" else (math.sin(math.pi * t / 2), math.cos(math.pi * t / 2))


def exact_flow(path, prediction):
    def field(x, t):
        (a, s), after, before = (coefficients(path, at) for at in (t, t + 1e-6, t - 1e-6))
        da, ds = ((late - early) / 2e-6 for late, early in zip(after, before, strict=True))
        score = -(x - a * MEAN) / (a * a * SPREAD**2 + s * s)
        noise, data = -s * score, MEAN - a * SPREAD**2 * score
        return {"score": score, "noise": noise, "data": data, "velocity": da * data + ds * noise}[prediction]

    return field


def run(field, flow, **options):
    generator = torch.Generator().manual_seed(0)

    def draw():
        return torch.randn(1, 1, 80, 80, generator=generator)

    noise = draw()
    return noise, integrate(field, noise, draw, flow, SamplerConfig(**options))


def assert_gaussian(samples, spread=SPREAD):
    assert samples.mean() == pytest.approx(MEAN, abs=0.03)
    assert samples.std() == pytest.approx(spread, abs=0.03)


@pytest.mark.parametrize(("path", "prediction"), FIELDS)
@pytest.mark.parametrize("sampler", ["euler", "heun", "dopri5"])
def test_an_ode_maps_each_noise_to_its_quantile(path, prediction, sampler):
    noise, samples = run(
        exact_flow(path, prediction), FlowConfig(path_type=path, prediction=prediction), sampler=sampler
    )
    assert (samples - (MEAN + SPREAD * noise)).abs().mean() < 0.01


@pytest.mark.parametrize(("path", "prediction"), FIELDS)
@pytest.mark.parametrize("sampler", ["sde", "sde_heun"])
@pytest.mark.slow
def test_every_sde_form_and_last_step(path, prediction, sampler):
    flow = FlowConfig(path_type=path, prediction=prediction)
    forms, last_steps = typing.get_args(DiffusionForm), ["mean", "euler", "tweedie", "none"]
    for form, last in {*itertools.product(forms, ["mean", "none"]), *itertools.product(["sigma"], last_steps)}:
        options = {"diffusion_form": form, "last_step": last, "last_step_size": 0.004, "num_sampling_steps": 160}
        assert_gaussian(run(exact_flow(path, prediction), flow, sampler=sampler, **options)[1])


def test_tweedie_gives_the_posterior_mean():
    a, s = coefficients("linear", 0.7)
    options = {"sampler": "sde", "last_step": "Tweedie", "last_step_size": 0.3}
    assert_gaussian(
        run(exact_flow("linear", "velocity"), FlowConfig(), **options)[1], a * SPREAD**2 / math.hypot(a * SPREAD, s)
    )


@pytest.mark.parametrize("options", [{"sampler": "ddpm"}, {"sampler": "ddim"}, {"sampler": "ddim", "eta": 1}])
@pytest.mark.parametrize("learned_variance", [True, False])
def test_diffusion_samplers(options, learned_variance):
    alpha_bars = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0).tolist()

    def field(x, step):
        alpha = alpha_bars[step]
        noise = math.sqrt(1 - alpha) * (x - math.sqrt(alpha) * MEAN) / (alpha * SPREAD**2 + 1 - alpha)
        return torch.cat([noise, torch.zeros_like(x)], dim=1) if learned_variance else noise

    assert_gaussian(run(field, FlowConfig(), **options)[1])


def test_respacing_and_the_schedule_s_end():
    assert respace(50)[:4] + respace(50)[-2:] == [0, 20, 41, 61, 979, 999]
    assert all(len(set(respace(count))) == count for count in range(2, 1001))
    assert Schedule().alpha_bar[-1] == pytest.approx(4.0358e-5, rel=1e-4)
    with pytest.raises(UserError, match="2 to 1000"):
        respace(1)


def test_the_bound_is_the_gaussians_kl_and_trains_only_the_variance():
    torch.manual_seed(0)
    data, noise, t = torch.randn(3, 1, 4, 4), torch.randn(3, 1, 4, 4), torch.tensor([5, 400, 999])
    output = torch.randn(3, 2, 4, 4, requires_grad=True)
    beta = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
    beta, now, before = (
        table.view(-1, 1, 1, 1) for table in (beta[t], (1 - beta).cumprod(0)[t], (1 - beta).cumprod(0)[t - 1])
    )
    noised, least, share = (
        now.sqrt() * data + (1 - now).sqrt() * noise,
        beta * (1 - before) / (1 - now),
        (output[:, 1:] + 1) / 2,
    )
    true, model = (
        torch.distributions.Normal((noised - beta / (1 - now).sqrt() * guess) / (1 - beta).sqrt(), variance.sqrt())
        for guess, variance in ((noise, least), (output[:, :1], beta**share * least ** (1 - share)))
    )
    bound = DiffusionObjective().terms(output, data, noise, t)[1]
    assert torch.allclose(
        bound.double(), torch.distributions.kl_divergence(true, model).mean((1, 2, 3)) / math.log(2), rtol=1e-4
    )
    bound.sum().backward()
    assert output.grad[:, 1].any() and not output.grad[:, 0].any()


@pytest.mark.parametrize(("path", "prediction"), FIELDS)
def test_the_exact_field_is_the_flow_loss_s_minimum(path, prediction):
    torch.manual_seed(0)
    data, noise, t = MEAN + SPREAD * torch.randn(1, 1, 300, 300), torch.randn(1, 1, 300, 300), torch.tensor([0.6])
    objective = FlowObjective(FlowConfig(path_type=path, prediction=prediction, loss_weight="likelihood"))
    best = exact_flow(path, prediction)(objective.noised(data, noise, t), 0.6)
    losses = [
        objective.loss(output, data, noise, t) for output in (best, best * 1.1, best * 0.9, best + 0.05, best - 0.05)
    ]
    assert losses[0] == min(losses)
    ends = path_at(path, objective.times(torch.tensor([0.0, 1.0])))
    assert ends.noise_rate.isfinite().all() and (prediction == "velocity" or ends.score_weight.isfinite().all())


@pytest.mark.parametrize(("channels", "guided_count"), [("all", 4), ("3", 3)])
def test_guidance_pushes_its_channels_and_only_inside_its_interval(channels, guided_count):
    sizes = []

    def network(x, t, labels):
        sizes.append(len(x))
        return labels.view(-1, 1, 1, 1).float().expand(-1, 8, 1, 1)

    config, x = SamplerConfig(cfg_channels=channels, guidance_interval=(0, 0.7)), torch.zeros(1, 4, 1, 1)
    field = guided(network, "DiT", torch.tensor([2]), 5, 3.0, config)
    assert field(x, 100).flatten().tolist() == [5 + 3 * (2 - 5)] * guided_count + [2] * (8 - guided_count)
    assert field(x, 900).flatten().tolist() == [2] * 8
    guided(network, "SiT", torch.tensor([2]), 5, 3.0, config)(x, 0.1)
    guided(network, "SiT", torch.tensor([2]), 5, 1.0, config)(x, 0.9)
    assert sizes == [2, 1, 1, 1]


@pytest.mark.parametrize("prediction", ["noise", "score"])
@pytest.mark.parametrize("path", ["linear", "gvp", "vp"])
def test_the_velocity_weight_turns_each_loss_into_the_velocity_s(path, prediction):
    """The velocity that an output implies is found by differentiating the path, not from the solver's formula."""
    generator = torch.Generator().manual_seed(0)
    data, noise, output = torch.randn(3, 4, 2, 3, 3, dtype=torch.float64, generator=generator)
    t = torch.tensor([0.2, 0.4, 0.7, 0.9], dtype=torch.float64)
    objective = FlowObjective(FlowConfig(path_type=path, prediction=prediction, loss_weight="velocity"))
    weights = path_at(path, t.view(-1, 1, 1, 1))
    guessed_noise = output if prediction == "noise" else -weights.noise_weight * output
    guessed_data = (objective.noised(data, noise, t) - weights.noise_weight * guessed_noise) / weights.data_weight
    _, miss = torch.func.jvp(
        lambda at: objective.noised(guessed_data - data, guessed_noise - noise, at), (t,), (torch.ones_like(t),)
    )
    assert torch.allclose(objective.loss(output, data, noise, t), miss.square().mean((1, 2, 3)))


def test_the_likelihood_weight_is_half_the_vp_process_s_beta_on_the_score_s_error():
    """Song et al., arXiv 2101.09258, with beta running from 0.1 at the data to 20 at the noise."""
    t, ones = torch.tensor([0.1, 0.5, 0.9], dtype=torch.float64), torch.ones(3, 1, 1, 1, dtype=torch.float64)
    objective = FlowObjective(FlowConfig(path_type="vp", prediction="score", loss_weight="likelihood"))
    assert torch.allclose(objective.loss(ones, ones, 0 * ones, t), (0.1 + 19.9 * (1 - t)) / 2)


def exact_diffusion(x, t):
    alpha_bar = Schedule().alpha_bar[int(t)].item()
    return math.sqrt(1 - alpha_bar) * (x - math.sqrt(alpha_bar) * MEAN) / (alpha_bar * SPREAD**2 + 1 - alpha_bar)


@pytest.mark.parametrize("sampler", ["dpmpp", "unipc"])
@pytest.mark.parametrize(
    ("prediction", "shift"), [("velocity", 1), ("noise", 1), ("data", 1), ("velocity", 2), (None, 1)]
)
def test_a_few_steps_map_each_noise_to_its_quantile(sampler, prediction, shift):
    noise = torch.linspace(-2, 2, 9).view(1, 1, 3, 3)
    if prediction:
        flow = FlowConfig(prediction=prediction, time_shift=shift)
        found = solve(exact_flow("linear", prediction), noise, sampler, 25, flow)
    else:
        found = solve(exact_diffusion, noise, sampler, 40, family="DiT")
    assert (found - (MEAN + SPREAD * noise)).abs().max() < 0.05


@pytest.mark.parametrize(("sampler", "order"), [("euler", 1), ("heun", 2), ("dpmpp", 2), ("unipc", 2)])
def test_each_solver_s_order_of_convergence(sampler, order):
    """On the samples' spread, which the schedulers' start at a noise level of 0.999 hardly moves."""
    noise = torch.tensor([-1.0, 1.0], dtype=torch.float64).view(2, 1, 1, 1)
    spreads = [
        solve(exact_flow("linear", "velocity"), noise, sampler, steps).diff(dim=0).item() / 2
        for steps in (80, 160, 320)
    ]
    observed = math.log2(abs(spreads[0] - spreads[1]) / abs(spreads[1] - spreads[2]))
    assert observed > order - 0.3 and spreads[2] == pytest.approx(SPREAD, abs=0.01)


@pytest.mark.parametrize("sampler", ["euler", "heun", "dopri5", "sde"])
def test_a_data_prediction_recovers_the_gaussian(sampler):
    assert_gaussian(run(exact_flow("linear", "data"), FlowConfig(prediction="data", time_shift=2), sampler=sampler)[1])


def test_a_shift_moves_the_steps_as_diffusers_does():
    from diffusers import FlowMatchEulerDiscreteScheduler

    seen, theirs = [], FlowMatchEulerDiscreteScheduler(shift=3)
    solve(lambda x, t: seen.append(1 - t) or x, torch.ones(1), "euler", 4, FlowConfig(time_shift=3))
    theirs.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    assert seen == pytest.approx(theirs.sigmas[:4].tolist())


def test_a_guide_takes_the_place_of_the_output_for_no_class():
    def network(factor):
        return lambda x, t, labels: factor * x + labels.view(-1, 1, 1, 1)

    field = guided(network(3), "SiT", torch.tensor([1]), 9, 2.5, SamplerConfig(), weak=network(1))
    assert field(torch.ones(1, 1, 1, 1), 0.5).item() == 2 + 2.5 * (4 - 2)


def test_an_unknown_prediction_is_refused():
    with pytest.raises(UserError, match="prediction cannot be 'other'"):
        FlowConfig.parse({"prediction": "other"})
