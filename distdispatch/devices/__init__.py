"""GPUs, virtual CPUs and clusters; splitting and gathering a batch."""
