"""Falkon: kernel ridge on m centres, by conjugate gradients."""

from kerneljax.models.falkon.host import fit_from_host
from kerneljax.models.falkon.solver import Falkon, solve

__all__ = ["Falkon", "fit_from_host", "solve"]
