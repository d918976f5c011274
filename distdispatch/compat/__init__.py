"""Everything that leans on TensorFlow's or Keras's private interfaces.

Each function says why no public call does the job, and tests/compat fails when upstream changes.
"""
