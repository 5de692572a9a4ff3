"""Models that find directions or groups in feature space."""
