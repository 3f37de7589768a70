"""Trains a small SiT in a loop of its own, then draws from it, saves it and scores it.

Run it as `python docs/examples/own_loop.py FOLDER [STEPS]`, on a folder of class folders such as data/digits.
"""

import sys

import torch

import vca_gen

folder, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 600
torch.manual_seed(0)
data = vca_gen.open_dataset(folder, image_size=8, vae="none", channels=1)
model = vca_gen.create_model("SiT-Nano/2", input_size=8, in_channels=1, num_classes=len(data.class_names))
objective, optimizer = vca_gen.FlowObjective(), torch.optim.AdamW(model.parameters(), lr=2e-3)

sampler = torch.utils.data.RandomSampler(range(len(data)), num_samples=32 * steps)
for images, labels in torch.utils.data.DataLoader(data, batch_size=32, sampler=sampler):
    labels[torch.rand(len(labels)) < 0.1] = len(data.class_names)  # Guidance needs some examples with no class.
    loss = objective(model, objective.batch(images, labels))["loss"].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

pipeline = vca_gen.Pipeline.from_model(model, vae="none", class_names=data.class_names)
pipeline(data.class_names[0], num_steps=10).images[0].save("first-class.png")
pipeline.save_pretrained("own-model")
result = vca_gen.evaluate(ckpt="own-model", ref=folder, features="pixels", num_fid_samples=200, num_sampling_steps=10)
print(f"Fréchet distance on pixels: {result.metrics['fd_pixels']:.3f}")
