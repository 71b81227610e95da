"""How far the policy's next-token distribution is from a teacher's, for one chunk of tokens at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus


class Lesson:
    """What a teacher predicts for a batch's targets. Not a dataclass, since FSDP would cast the tensors in it."""

    def __init__(self, logits: Callable[[slice], Tensor], beta: float, temperature: float) -> None:
        self.logits = logits
        """Computes those of some targets, in fp32, with the teacher's scale and soft cap."""
        self.beta, self.temperature = beta, temperature

    def compare(self, log_probs: Tensor, at: float, rows: slice, validating: bool) -> tuple[Tensor, Tensor]:
        """With the student's `log_probs` of those targets at the temperature `at`, which it may overwrite.

        Returns the divergence above the rows of `_agreement`, and its gradient by the logits of `log_probs`.
        """
        teacher, width = self.logits(rows), log_probs.shape[1]
        common = min(width, teacher.shape[1])  # what one table has beyond the other is padding, and no token
        student, teacher, factor = log_probs[:, :common], teacher[:, :common], at / self.temperature
        others = _agreement(student * at, teacher) if validating else student.new_zeros(3, len(student))
        if common < width or factor != 1:
            student = student.mul_(factor).log_softmax(1)
        teacher = (teacher if self.temperature == 1 else teacher.div_(self.temperature)).log_softmax(1)
        values, gradient = _divergence(student, teacher, self.beta)
        gradient = gradient if factor == 1 else gradient.mul_(factor)
        return torch.cat([values[None], others]), pad(gradient, (0, width - common)) if common < width else gradient


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """For each row of log-probs, and its gradient by the student's logits. It overwrites both arguments.

    This is the generalized Jensen-Shannon divergence of GKD (arXiv 2306.13649), with its two limits as TRL has them:
    KL(teacher || student) at `beta` 0, and KL(student || teacher) at 1.
    """
    gap = student - teacher
    if beta == 0:
        return -_expected(teacher.exp_(), gap), student.exp_().sub_(teacher)
    if beta == 1:
        reverse = _expected(student.exp_(), gap)
        return reverse, student.mul_(gap.sub_(reverse[:, None]))
    # The student's log-probs less those of the mixture, beta * teacher + (1 - beta) * student.
    above = softplus(math.log(beta / (1 - beta)) - gap).add_(math.log(1 - beta)).neg_()
    of_student, of_teacher = _expected(student.exp_(), above), -_expected(teacher.exp_(), gap.sub_(above))
    gradient = student.mul_(above.sub_(of_student[:, None])).mul_(1 - beta)
    return beta * of_teacher + (1 - beta) * of_student, gradient


def _agreement(student: Tensor, teacher: Tensor) -> Tensor:
    """From logits. Rows: whether both like the same token best, the forward KL, and the reverse KL."""
    same = (student.argmax(1) == teacher.argmax(1)).float()
    student, teacher = student.log_softmax(1), teacher.log_softmax(1)
    gap = student - teacher
    return torch.stack([same, -_expected(teacher.exp_(), gap), _expected(student.exp_(), gap)])


def _expected(probabilities: Tensor, values: Tensor) -> Tensor:
    return (probabilities * values).sum(1)
