"""An ordinary PyTorch script, which knows nothing of jaxgate. study.toml puts it on trial.

It trains until it fits the training digits. At a high rate it raises, and at a low one it all but hangs.
"""

import argparse

import torch
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser()
parser.add_argument("--activation", default="ReLU")
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--split", choices=("validation", "test"), default="test")
args = parser.parse_args()

digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
train, scored = slice(1000), slice(1000, 1400) if args.split == "validation" else slice(1400, None)

torch.manual_seed(args.seed)
activation = getattr(torch.nn, args.activation)()
model = torch.nn.Sequential(
    torch.nn.Linear(64, 64), activation, torch.nn.Dropout(args.dropout), torch.nn.Linear(64, 10)
)
optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
while (loss := torch.nn.functional.cross_entropy(model(x[train]), y[train])) > 0.05:
    assert loss < 20, "the loss has exploded"
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print((model.eval()(x[scored]).argmax(1) == y[scored]).float().mean().item())
