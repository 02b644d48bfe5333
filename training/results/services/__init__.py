"""What lies outside the pipeline: W&B and the Hugging Face Hub."""
