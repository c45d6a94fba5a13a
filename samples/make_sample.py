"""Train the sample model on Fashion-MNIST, and write it with its calibration and evaluation data.

Needs torch, numpy and onnx, and the data set's four .gz files (Debian: dataset-fashion-mnist).
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

CALIBRATION_IMAGES = 256
EVALUATION_IMAGES = 500
BATCH = 64


class RowReader(nn.LSTM):
    """A subclass of nn.LSTM that reads a feature map from top to bottom and gives its last output."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        rows = features.permute(2, 0, 1, 3).flatten(2)
        return super().forward(rows)[0][-1]


def convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, padding: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


class FashionNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(1, 32, stride=2)
        self.down = convolution(32, 96, stride=2)
        self.residual = nn.Sequential(convolution(96, 96), convolution(96, 96))
        self.narrow = convolution(96, 64, kernel=1, padding=0)
        self.pad = nn.ConstantPad2d(1, 0.5)
        self.wide = convolution(96, 64, padding=0)
        self.merge = convolution(128, 64, stride=2)
        self.rows = RowReader(64 * 4, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.down(self.stem(image))
        features = features + self.residual(features)
        features = torch.cat([self.narrow(features), self.wide(self.pad(features))], dim=1)
        return self.head(self.rows(self.merge(features)))


def load_split(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Images [N, 1, 28, 28] in 0..1, and their labels."""
    pixels = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, 28, 28).astype(np.float32) / 255
    return torch.from_numpy(images), torch.from_numpy(np.frombuffer(labels, np.uint8, offset=8).astype(np.int64))


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=steps)
    model.train()
    for step in range(1, steps + 1):
        batch = torch.randint(len(images), (BATCH,))
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    predictions = torch.cat([model(batch).argmax(1) for batch in images.split(250)])
    return (predictions == labels).float().mean().item()


def export(model: nn.Module, example: torch.Tensor, path: Path) -> None:
    # The TorchScript exporter names nodes after their modules, and records no paths of this machine.
    axes = {"image": {0: "batch"}, "logits": {0: "batch"}}
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(model, (example,), path, dynamo=False, opset_version=17, dynamic_axes=axes, **names)
    onnx.checker.check_model(path, full_check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    parser.add_argument("--steps", type=int, default=1800)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    train_images, train_labels = load_split(arguments.dataset, "train")
    test_images, test_labels = load_split(arguments.dataset, "t10k")
    model = FashionNet()
    train(model, train_images, train_labels, arguments.steps)
    print(f"accuracy on the test split: {accuracy(model, test_images, test_labels):.2%}")

    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    export(model, test_images[:1], output / "fashion.onnx")
    np.savez_compressed(output / "calibration.npz", image=train_images[:CALIBRATION_IMAGES].numpy())
    np.savez_compressed(output / "evaluation.npz", image=test_images[:EVALUATION_IMAGES].numpy())
    np.savetxt(output / "labels.txt", test_labels[:EVALUATION_IMAGES].numpy(), fmt="%d")


if __name__ == "__main__":
    main()
