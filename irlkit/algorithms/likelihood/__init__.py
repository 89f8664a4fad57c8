"""The likelihood of demonstrated choices under a soft-optimal policy, its derivatives, and its maximum."""
