"""Values of input options that mean something of their own, even beside a file of that name."""

PLANNERS = {
    "lqr": "lqr:LQR",
    "ilqr": "lqr:ILQR",
    "collocation": "collocation:Collocation",
    "cem": "cem:CEM",
    "mcts": "mcts:MCTS",
}
"""Each planner's module in `experts/planners`, and its class."""
EXPERTS = ("builtin", "random", "keyboard", *PLANNERS)
KEYWORDS = (*EXPERTS, "logs", "rows", "none")
