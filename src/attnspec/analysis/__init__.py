"""What a pattern costs, how far it carries information and what it looks like. Nothing here imports torch.

`sequence.py` sets up the tokens that every analysis looks at. `costs.py`, `influence.py`, `comparison.py`,
`density.py` and `lint.py` each answer one question from the planner's plans, so none visits n² pairs.
`synthetic.py` makes up the lengths and inputs that a user did not give, and `wording.py` words the results.
`oracle.py` does visit all pairs: it is the slow definition that everything else is tested against.
"""
