"""The argument is the number of hosts."""

import sys

import lightning
import tokens
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = tokens.bigram_model()

    def training_step(self, batch):
        self.log("loss", loss := tokens.bigram_loss(self.layers, batch), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


hosts, model = int(sys.argv[1]), Model()
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=hosts, devices=2 // hosts, max_epochs=2, logger=False
)
trainer.fit(model, torch.utils.data.DataLoader(tokens.Tokens(), batch_size=4))
tokens.save(model)
