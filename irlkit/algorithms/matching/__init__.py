"""What apprenticeship and the sampled lp share: rounds of best responses to a linear reward."""
