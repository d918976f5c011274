"""Which entry runs at a step. NumPy only."""

from distdispatch.policies._annealed import annealed
from distdispatch.policies._bandit import bandit
from distdispatch.policies._cycle import cycle
from distdispatch.policies._even import even
from distdispatch.policies._mixture import mixture
from distdispatch.policies._staged import staged
from distdispatch.policies._unimax import unimax
from distdispatch.policies._weighted import weighted
from distdispatch.policies.base import Policy

__all__ = [
    "Policy",
    "annealed",
    "bandit",
    "cycle",
    "even",
    "mixture",
    "staged",
    "unimax",
    "weighted",
]
