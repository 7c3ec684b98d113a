"""The likelihood of independent rows with linear predictors. A sample has constant predictors."""
