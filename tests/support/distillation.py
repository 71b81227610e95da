"""Distillation as a textbook has it, with full logits and one sequence at a time."""

import math

import torch

from tests.support.plain import RATE


def plain_divergence(student, teacher, beta, temperature=1.0):
    """For each row of logits."""
    student, teacher = ((logits.double() / temperature).log_softmax(-1) for logits in (student, teacher))

    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1).float()

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def trained_logits(student, teacher, rows):
    """Both models', for all trained tokens of rows with `input_ids` and `labels`, over the ids that both have."""

    def logits(model):
        parts = (model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows)
        return torch.cat([part[torch.tensor(row["labels"][1:]) != -100] for part, row in zip(parts, rows, strict=True)])

    ours, theirs = logits(student), logits(teacher).detach()
    return ours[:, : theirs.shape[1]], theirs[:, : ours.shape[1]]


def distill_plainly(student, teacher, rows, step_size, beta=1.0, temperature=1.0, rate=RATE):
    """One epoch of SGD in the rows' order. Returns the student, and its metrics on the held-out rows."""
    optimizer = torch.optim.SGD([weight for weight in student.parameters() if weight.requires_grad], rate)
    train, held_out = ([row for row in rows if row["split"] == split] for split in ("train", "eval"))
    for start in range(0, len(train), step_size):
        both = trained_logits(student, teacher, train[start : start + step_size])
        plain_divergence(*both, beta, temperature).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        ours, theirs = trained_logits(student, teacher, held_out)
    by_token = {
        "eval_loss": plain_divergence(ours, theirs, beta, temperature),
        "eval_forward_kl": plain_divergence(ours, theirs, 0),
        "eval_reverse_kl": plain_divergence(ours, theirs, 1),
        "eval_accuracy": (ours.argmax(1) == theirs.argmax(1)).float(),
    }
    return student, {name: float(values.mean()) for name, values in by_token.items()}
