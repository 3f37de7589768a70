"""Prints the most stack and shared memory that VCA's kernels take, for each GPU generation, head size and tile choice.

Run it as `python benchmarks/kernel_resources.py`. It compiles the kernels and needs no GPU.
"""

import argparse
import itertools

import torch
from cross_compile import compile_block, stack_bytes
from tqdm import tqdm

from vca_gen.attention.kernels.tiles import VCA_TILES
from vca_gen.runtime.tables import markdown_table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--capabilities", type=int, nargs="+", default=[80, 89, 90], help="The GPU generations.")
    parser.add_argument("--head-sizes", type=int, nargs="+", default=[64, 72], help="Channels in a head.")
    parser.add_argument("--tiles", nargs="+", choices=VCA_TILES, default=list(VCA_TILES), help="The tile choices.")
    parser.add_argument("--sides", type=int, nargs="+", default=[16, 64], help="Sides of the grid of tokens.")
    flags, rows = parser.parse_args(), []
    for capability, head_size, tiles in tqdm(
        list(itertools.product(flags.capabilities, flags.head_sizes, flags.tiles))
    ):
        compiled = [
            kernel
            for side in flags.sides
            for kernel in compile_block(capability, 4 * head_size, 4, torch.bfloat16, side=side, tiles={"VCA": tiles})
            if kernel.name.startswith("vca")
        ]
        most = max(map(stack_bytes, compiled)), max(kernel.metadata.shared for kernel in compiled)
        rows.append([f"sm_{capability}", head_size, tiles, *most])
    print(markdown_table(["target", "head size", "tiles", "stack bytes a thread", "shared bytes"], rows))
