"""Likelihoods, with the estimate, priors, estimands and Stan data of each. `binding` selects one for a model."""
