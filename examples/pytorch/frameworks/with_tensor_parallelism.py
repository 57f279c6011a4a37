"""Runs a small Llama with transformers' tensor parallelism, and compares its logits with those of one process."""

import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
alone, tokens = LlamaForCausalLM(LlamaConfig(num_attention_heads=8, **sizes)), torch.randint(128, (2, 9))
with tempfile.TemporaryDirectory() as directory:
    alone.save_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory, tp_plan="auto")
with torch.no_grad():
    logits = model(tokens.to(model.device)).logits.cpu()
    torch.testing.assert_close(logits, alone(tokens).logits, rtol=1e-4, atol=1e-5)
assert model.tp_size > 1, "start at least two ranks"
print(f"one of {model.tp_size} ranks has the logits of one process", flush=True)
torch.distributed.destroy_process_group()
