# How much of each source? 24 drawn mixtures, and then the one that they speak for. See docs/studies.md.
#     snakemake --profile local all --configfile experiments/mixture.yaml
#     samerun fit --mixture --configfile experiments/mixture.yaml
name: mixture

tokenizer:
  train: {vocab_size: 512}

# Three kinds of text within Python's own documentation stand for three corpora.
# Filters leave held-out text alone, so here all three are validated on the same documents.
data:
  sequence_length: 64
  sources:
    classes: {format: python, filter: "experiments/own_code/filters.py:is_about_classes"}
    prose: {format: python, filter: "experiments/own_code/filters.py:is_other_prose"}
    tables: {format: python, filter: "experiments/own_code/filters.py:is_code_or_table"}
  holdout: 0.1

model:
  architecture: llama
  settings: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 1, num_attention_heads: 2}

train: {steps: 200, global_batch_size: 8, micro_batch_size: 8}
optimizer: {lr: 6e-3}
schedule: {name: linear, warmup_steps: 20}

sweep: {data.mixture: {sample: 24}}
runs:
  search: {}
  by-size: {data.mixture: [classes, prose, tables]}
  best: {data.mixture: best}

evaluation: {inline: true, micro_batch_size: 32}
resources: {device: cpu, devices_per_node: 1}
