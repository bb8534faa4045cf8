import tokens
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = tokens.bigram_model()
loader = torch.utils.data.DataLoader(tokens.Tokens(), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(loss := tokens.bigram_loss(model, batch))
    accelerator.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    accelerator.print(accelerator.gather(loss.detach()))
accelerator.save_state("output")
tokens.save(accelerator.unwrap_model(model))
accelerator.end_training()
