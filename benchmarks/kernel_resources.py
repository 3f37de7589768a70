"""Prints the most stack and shared memory that VCA's kernels take, for each GPU generation, head size and tile choice.

Run it as `python benchmarks/kernel_resources.py`. It compiles the kernels and needs no GPU.
"""

import itertools

import torch
from cross_compile import compile_block, stack_bytes
from tqdm import tqdm

from vca_gen.attention.kernels.tiles import VCA_TILES
from vca_gen.runtime.tables import markdown_table

if __name__ == "__main__":
    rows = []
    for capability, head_size, tiles in tqdm(list(itertools.product((80, 89, 90), (64, 72), VCA_TILES))):
        compiled = [
            kernel
            for side in (16, 64)
            for kernel in compile_block(capability, 4 * head_size, 4, torch.bfloat16, side=side, tiles={"VCA": tiles})
            if kernel.name.startswith("vca")
        ]
        most = max(map(stack_bytes, compiled)), max(kernel.metadata.shared for kernel in compiled)
        rows.append([f"sm_{capability}", head_size, tiles, *most])
    print(markdown_table(["target", "head size", "tiles", "stack bytes a thread", "shared bytes"], rows))
