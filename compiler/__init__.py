"""From a layer's pattern to the plans and programs that kernels run. It needs numpy, and no torch.

From the bottom up: `ir` is the trees, `layout` and `inputs` a parsed file, `batch` a call's tokens,
`simplify` what can be proved of a predicate, `plan` and `planner` its pairs as intervals, `score` a score as
instructions, and `decode` what a decoding step needs in place of a plan.
"""
