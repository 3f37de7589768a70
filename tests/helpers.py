import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import vca_gen
from vca_gen.commands.main import main
from vca_gen.weights.native import checkpoints_in

ROOT = Path(__file__).parents[1]
QUICK_INTERPRETER = ROOT / "tests" / "quick_interpreter.py"
TINY = ["--vae", "none", "--image-size", 8, "--global-batch-size", 8, "--sample-every", 0, "--lr", 1e-3]
# Two cards as their data sheets give them: 3,350 and 320 GB/s.
H100 = SimpleNamespace(total_memory=80 * 2**30, memory_clock_rate=2_619_000, memory_bus_width=5120, major=9)
T4 = SimpleNamespace(total_memory=15 * 2**30, memory_clock_rate=5_001_000, memory_bus_width=256, major=7)
# By default a result goes into its run, and some runs are shared between tests.
HERE = ["--out", "result.json"]
# So long a run would go through the self-check, and then round differently from the short one that it is held to.
ENDLESS = ["--max-steps", 10**6, "--no-compile", "--backend", "reference"]


def relative_error(ours, theirs):
    ours, theirs = ours.detach().double().cpu(), theirs.detach().double().cpu()
    assert ours.shape == theirs.shape
    return ((ours - theirs).norm() / theirs.norm()).item()


@torch.no_grad()
def randomised(model, seed=0, spread=0.05):
    """A fresh DiT outputs zero, which would let any comparison pass."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += spread * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def nano(name="DiT-Nano/2", **options):
    torch.manual_seed(0)
    return randomised(vca_gen.create_model(name, **{"input_size": 8, "num_classes": 5} | options))


def diffusers_dit(**options):
    from diffusers import DiTTransformer2DModel

    torch.manual_seed(0)
    shape = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 4, "sample_size": 8, "out_channels": 8}
    model = randomised(DiTTransformer2DModel(**shape | {"num_embeds_ada_norm": 5} | options)).eval()
    for block in model.transformer_blocks[1:]:
        block.norm1.emb.load_state_dict(model.transformer_blocks[0].norm1.emb.state_dict())
    return model


def example_inputs(model, batch=3):
    config, generator = model.config, torch.Generator().manual_seed(1)
    x = torch.randn(batch, config.in_channels, *config.input_size, generator=generator)
    t = torch.linspace(0.05, 0.95, batch)
    return x, (t * 1000).long() if config.family == "DiT" else t, torch.arange(batch) % config.num_classes


def write_images(folder, counts, size=8, seed=0):
    """Noisy images whose colour follows their class."""
    random = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        colour = random.integers(40, 215, 3)
        for index in range(count):
            pixels = (colour + random.integers(-40, 40, (size, size, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index:03d}.png")
    return folder


def cli(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def refusal(capsys, *arguments):
    """The one message of a command that must fail."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) != 0
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message[message.index("error: ") :]


def train_arguments(data, run, *extra, model=None):
    # The tests' VAE has five channels, which would not fit a token in patches of 4.
    model = model or ("SiT-Nano/2" if "--vae" in extra else "SiT-Nano/4")
    return ["train", "--model", model, "--data-path", data, "--run-dir", run, *TINY, *extra]


def train(data, run, *extra, **options):
    cli(*train_arguments(data, run, *extra, **options))
    return run


def final_state(run):
    return load_file(checkpoints_in(run / "checkpoints")[-1])


def logged(run, key="loss"):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [(line["step"], line[key]) for line in lines if key in line]


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, launcher=(), **options):
    """Starts vca-gen in a process of its own, on one thread."""
    command = [sys.executable, *launcher, "-m", "vca_gen", *arguments]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([str(word) for word in command], env=environment, **pipes | options)


def finish(process, code=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == code, output[-3000:]
    return output


def _run_as_rank(arguments, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(main(arguments))


def in_own_process(*arguments, ranks=1):
    """Runs vca-gen to its end, as torchrun would for several ranks, and gives the output. The processes are forked
    from one that has imported the libraries, which would otherwise take most of such a test's time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vca_gen.public", "torch._dynamo", "matplotlib.figure", "pytest"])
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    places = [{}]
    if ranks > 1:
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
        places = [dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks)]
    with tempfile.NamedTemporaryFile("r") as output:
        words = [str(word) for word in arguments]
        processes = [context.Process(target=_run_as_rank, args=(words, shared | own, output.name)) for own in places]
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
            process.kill()
        text = output.read()
    assert [process.exitcode for process in processes] == [0] * ranks, text[-3000:]
    return text


def torchrun(ranks, *extra, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *extra]


def flip_a_bit(content, at, bit=0):
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]


def everything(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def warnings_of(capsys, *arguments):
    capsys.readouterr()
    cli(*arguments)
    return "\n".join(line for line in capsys.readouterr().err.splitlines() if "warning: " in line)
