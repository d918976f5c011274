"""LoRA adapters, Keras's and PEFT's, and folding them into kernels."""
