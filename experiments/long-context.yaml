# Sequences of 2,048 tokens, each split over two ranks:
#     snakemake --profile local all --configfile experiments/long-context.yaml
extends: config.yaml
name: long-context
data: {sequence_length: 2048, isolate_documents: true}
train: {steps: 50, global_batch_size: 2, micro_batch_size: 1, context_parallel: 2}
evaluation: {micro_batch_size: 1}
