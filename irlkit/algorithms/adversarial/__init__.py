"""What gail, airl and sqil share: a solver that is steered towards the demonstrations, and judged by them."""
