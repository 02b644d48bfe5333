# A model of two files, an objective and a probe, all from experiments/own_code/:
#     snakemake --profile local all --configfile experiments/own-code.yaml
extends: config.yaml
name: own-code
model: {architecture: "experiments/own_code/net.py:Net", settings: {width: 128, depth: 2}}
objective: {name: "experiments/own_code/loss.py:Focal", settings: {gamma: 1}}
monitor:
  probes:
    entropy: {function: "experiments/own_code/probes.py:entropy", every_steps: 10}
