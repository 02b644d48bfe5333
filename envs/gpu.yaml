# For `snakemake --sdm conda` with GPUs: CUDA 12.9, without apex and flash-attn (docs/cluster.md).
# On a login node without a GPU, set CONDA_OVERRIDE_CUDA=12.9.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch=2.10.0=cuda129*
  - pip
  - pip:
      - backports-zstd==1.9.0
      - filelock==4.7.0
      - gigatoken==0.10.0
      - huggingface-hub==2.8.0
      - ijson==3.6.0
      - jinja2==3.1.6
      - matplotlib==3.11.2
      - pandas==3.1.2
      - peft==0.22.0
      - plotly==7.3.0
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - rensa==0.5.0
      - rich==15.0.0
      - safetensors==0.8.0
      - scikit-learn==1.9.1
      - scipy==1.17.1
      - submitit==1.5.4
      - threadpoolctl==3.8.0
      - tokenizers==0.23.3
      - torchao==0.18.0
      - transformers==5.27.1
      - wandb==0.32.0
      - xxhash==4.1.0
