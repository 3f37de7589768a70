"""Prints the speed of a training step under the default flags, over that of the original recipe.

Run it as `python benchmarks/measure_default_path.py`. The two are `vca-gen bench`'s vca-auto and original. Here they
take turns, because a shared CPU's speed drifts by more than they differ.
"""

from vca_gen.commands.contenders import attention_of, training_step
from vca_gen.models.config import ModelConfig, shape_of
from vca_gen.runtime.devices import default_device, device_name
from vca_gen.runtime.timing import milliseconds_by_turns

if __name__ == "__main__":
    device = default_device()
    for name, batch, rounds in (("DiT-Nano/2", 8, 100), ("DiT-S/2", 8, 9)):
        steps = [
            training_step(contender, ModelConfig.parse(shape_of(name) | attention_of(contender)), batch, device)
            for contender in ("vca-auto", "original")
        ]
        ours, original = milliseconds_by_turns(steps, rounds)
        print(f"{device_name(device)}, {name}, batch {batch}: {original / ours:.2f} times the original's speed")
