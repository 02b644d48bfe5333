# Instruction tuning of a pretrained Llama, after llama-recipes.
name: llama-finetune
seed: 42

model:
  pretrained: models/llama # a folder, or a Hub name
  attention: sdpa # or eager
  # freeze_layers: 1
  # quantization: 8bit # or 4bit; needs peft
# tokenizer: {pretrained: models/another-tokenizer} # the embeddings grow to fit
# peft: {method: lora, rank: 8, alpha: 32, dropout: 0.05, targets: [q_proj, v_proj]}
# peft: {method: llama_adapter, prompt_length: 10, layers: 30}

data:
  sequence_length: 4096
  batching: packing # or padding
  sources:
    samsum: &dialogues
      path: data/samsum/train.jsonl
      prompt: "Summarize this dialog:\n{dialogue}\n---\nSummary:\n"
      completion: "{summary}"
    samsum-validation: {<<: *dialogues, path: data/samsum/validation.jsonl}
  validation: [samsum-validation]

train:
  epochs: 3 # `steps` beside it is a cap
  global_batch_size: 32
  micro_batch_size: 4
  precision: bf16-mixed # or bf16-true, fp16-mixed
  clip_norm: null
  sharding: full # `none` switches FSDP's sharding off
  activation_checkpointing: true

optimizer: {name: adamw, lr: 1e-4, betas: [0.9, 0.999], weight_decay: 0}
schedule: {name: epoch_decay, gamma: 0.85}

evaluation: {at_start: true, every_steps: 50, micro_batch_size: 1, inline: true} # `samples` is a cap
checkpoint: {final_optimizer: false}
# monitor: {flop_counter: true} # or profiler
# tracking: {wandb: {project: llama, entity: my-lab, group: sft, tags: [samsum], notes: first try, job_type: tune}}
resources: {nodes: 1, devices_per_node: 8}
