"""What a pattern costs, how far it carries information and what it looks like. Nothing here imports torch.

`sequence.py` sets up the tokens that every analysis looks at. `costs.py`, `influence.py`, `comparison.py`,
`density.py` and `lint.py` each answer one question from the planner's plans, so none visits n² pairs.
Where a user gave none, `thresholds.py` picks a length and `synthetic.py` makes up the inputs. `wording.py`
words the results. `oracle.py` does visit all pairs: it is the slow definition that all else is tested by.
`serving.py` lays a pattern's keys out in a serving engine's blocks, and counts the requests that fit.
"""
