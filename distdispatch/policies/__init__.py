"""Which entry runs at a step. NumPy only."""

from distdispatch.policies._annealed import annealed
from distdispatch.policies._bandit import bandit
from distdispatch.policies._cycle import cycle
from distdispatch.policies._unimax import unimax
from distdispatch.policies._weighted import weighted
from distdispatch.policies.base import Policy

__all__ = ["Policy", "annealed", "bandit", "cycle", "unimax", "weighted"]
