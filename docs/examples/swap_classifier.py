"""Trains a small DeiT, with VCA swapped in, to classify scikit-learn's handwritten digits. It needs timm."""

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import vca_gen


def train_and_test(epochs: int = 10) -> float:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 8 - 1).float(), torch.tensor(digits.target)
    training, held_out = torch.randperm(len(images)).split(1500)

    shape = {"img_size": 8, "patch_size": 2, "in_chans": 1, "embed_dim": 48, "depth": 3, "num_classes": 10}
    model = vca_gen.swap_attention(timm.create_model("deit_tiny_patch16_224", **shape))

    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=epochs * 60)
    for epoch in range(epochs):
        for batch in training[torch.randperm(len(training))].chunk(60):
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
    return (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()


if __name__ == "__main__":
    print(f"held-out accuracy {train_and_test():.1%}")
