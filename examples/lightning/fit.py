"""Fits a line on several nodes, with their GPUs if they have any."""

import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Line(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        return torch.nn.functional.mse_loss(self.layer(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.5)


x = torch.linspace(-1, 1, 256).unsqueeze(1)
trainer = lightning.Trainer(
    num_nodes=int(os.environ["SKYPILOT_NUM_NODES"]),
    strategy="ddp",
    max_epochs=5,
    barebones=True,
)
model = Line()
trainer.fit(model, DataLoader(TensorDataset(x, 3 * x), batch_size=16))
slope = model.layer.weight.item()
print(f"rank {trainer.global_rank} of {trainer.world_size} found the slope {slope:.1f}")
