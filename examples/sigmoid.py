"""Sigmoid attention (Ramapuram et al., 2024): each weight is `sigmoid(score + bias)`, with no softmax.

A softmax of `log(w)` is `w / sum(w)`, and its log-sum-exp is `log(sum(w))`. So the output times
`exp(lse)` is the sum under the weights `w` themselves. That holds for any positive function of the score.
"""

import math

import torch

import attnspec

# log(sigmoid(x)), in a form that neither overflows nor rounds to log(0).
PATTERN = """
input bias
def log_sigmoid(x) = min(x, 0) - log(1 + exp(-abs(x)))
local(256) with score = log_sigmoid(qk + bias[0])
"""


def sigmoid_attention(q, k, v, bias):
    out, lse = attnspec.attention(q, k, v, PATTERN, inputs={"bias": bias}, return_lse=True)
    return out * lse.exp()[..., None]


def with_dense_weights(q, k, v, bias):
    weights = torch.sigmoid(q @ k.mT / math.sqrt(q.shape[3]) + bias)
    return weights.tril().triu(-255) @ v


def main():
    q, k, v = torch.randn(3, 1, 4, 600, 32)
    leaves = [x.requires_grad_() for x in (q, k, v, torch.tensor([-math.log(256)]))]
    out, expected = sigmoid_attention(*leaves), with_dense_weights(*leaves)
    torch.testing.assert_close(out, expected)
    gradients = (torch.autograd.grad(x.square().sum(), leaves) for x in (out, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    print("the output and its gradients equal those of dense weights")


if __name__ == "__main__":
    main()
