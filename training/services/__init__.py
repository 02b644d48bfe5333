"""What lies outside the pipeline: W&B, the Hugging Face Hub and lm-evaluation-harness."""
