"""From a layer's pattern to the plans and programs that kernels run. It needs numpy, and no torch.

From the bottom up: `ir` is the trees, with `printer` and `rewriting`; `layout` and `inputs` are a parsed
file; `batch` is a call's tokens; `simplify` is what can be proved of a predicate; `plan` and `planner` give
its pairs as intervals; `program` and `score` give a score as instructions; and `decode` is what a decoding
step needs in place of a plan.
"""
