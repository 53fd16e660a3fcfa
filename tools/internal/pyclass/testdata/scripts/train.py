"""A script: it parses arguments, prints, reads its input, and never stops training."""

import argparse
import sys

import experiment_tracker
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--heads", type=int, default=4)
args = parser.parse_args()
print('{"error": "this is no reply"}', sys.stdin.read())
run = experiment_tracker.init(project="blocks")

with open("no such corpus.txt") as corpus:  # noqa: PTH123
    text = corpus.read()
n_embd = 32


@experiment_tracker.watch
class Block(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(n_embd, args.heads, 48, batch_first=True)


model = Block()
while True:
    pass
