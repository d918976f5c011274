"""Pretrained text encoders from the Hugging Face Hub. They need the `text` extra."""
