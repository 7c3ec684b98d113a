"""Posterior computation: NUTS, importance sampling and quadrature."""
