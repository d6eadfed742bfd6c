"""Trains, evaluates and samples distilgpt2 portably: language_model.py [STEPS [TOKENS]]."""

import sys

import torch
from transformers import AutoModelForCausalLM

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2
length = int(sys.argv[2]) if len(sys.argv) > 2 else 8
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
tokens = torch.randint(50_000, (1, length)).to(device)
mask = torch.ones_like(tokens)

model.train()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for _ in range(steps):
    loss = model(tokens, attention_mask=mask, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

model.eval()
sampled = model.generate(tokens, attention_mask=mask, max_new_tokens=3, do_sample=True)
assert sampled.device.type == device.type
print(loss.item(), sampled.tolist())
