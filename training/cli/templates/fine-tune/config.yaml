# yaml-language-server: $schema=samerun.schema.json
# The line above lets an editor complete and check this file. `samerun schema --markdown` lists every setting.

# A LoRA adapter teaches a small pretrained model to rewrite dates, from the examples in examples.jsonl.
# It needs `pip install peft`, and downloads the model once (270 MB). A CPU is enough.
name: fine-tune

model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct} # a Hub name or a folder
peft: {method: lora, rank: 8} # leave it out to tune every weight

data:
  sequence_length: 64
  batching: padding # one example in each row of a batch
  sources:
    examples:
      path: examples.jsonl
      prompt: "Question: {question}\nAnswer:" # the braces name fields of the file
      completion: " {answer}" # only this part is learned
  holdout: 0.15

train:
  epochs: 2
  global_batch_size: 8

optimizer: {lr: 1e-3}
schedule: {name: cosine, warmup_steps: 2}
evaluation:
  at_start: true
  generation: {prompts: ["Question: When is 9 June 1987?\nAnswer:"], max_new_tokens: 16}
