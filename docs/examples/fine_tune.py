"""Teaches a quantized model one sentence. Usage: fine_tune.py MODEL.gguf ADAPTER_FOLDER"""

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed

import nybble

path, folder = Path(sys.argv[1]), sys.argv[2]
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
model = nybble.torch.from_pretrained(path)
model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))

ids = tokenizer("A nybble is half of a byte.")["input_ids"]
arguments = TrainingArguments(
    folder, max_steps=40, learning_rate=3e-3, logging_steps=10, save_strategy="no"
)
Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
model.save_pretrained(folder)
tokenizer.save_pretrained(folder)

prompt = tokenizer("A nybble", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=8)[0]))
