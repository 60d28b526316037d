"""The last stage of a stacked model: the image beside measured structures, age and sex, and any other numbers."""

import torch
from torch import Tensor, nn

TERMS = 4  # of the curve: a constant, age, its square and sex
FADE_YEARS = 20


def curve_terms(age: Tensor, sex: Tensor) -> Tensor:
    """``sex`` is 1 for male and 0 for female. Where it is NaN, the person lies halfway between."""
    decades = (age - 70) / 10
    return torch.stack([torch.ones_like(age), decades, decades**2, (sex - 0.5).nan_to_num()], dim=-1)


def weight_of_age(age: Tensor, youngest_patient: Tensor | float) -> Tensor:
    """1 from the age of the youngest patient, and 0 without an age.

    Below it, no patient shows how far from their peers the ill lie. So age fades out, and the scan speaks alone.
    """
    return (1 - (youngest_patient - age) / FADE_YEARS).nan_to_num().clamp(0, 1)


class Stack(nn.Module):
    """Joins the image's logits with numeric inputs, once it has been fitted. Until then the logits pass through.

    Image and structures add up to the scan's evidence. One linear layer reads that as it is, and another reads how far
    it lies from the curve of healthy people of this age and sex. Both also read the other numbers.

    Args:
        structures: how many measured structures follow the ``others`` among the numeric inputs.
        age_curve: whether age and sex come last.
    """

    is_fitted: Tensor
    evidence_weight: Tensor
    curve: Tensor
    ages: Tensor
    youngest_patient: Tensor
    forms: Tensor

    def __init__(self, num_classes: int, *, others: int, structures: int, age_curve: bool) -> None:
        super().__init__()
        self.others, self.structures, self.age_curve = others, structures, age_curve
        self.register_buffer("is_fitted", torch.tensor(False))
        self.register_buffer("evidence_weight", torch.zeros(num_classes + structures, num_classes))
        self.register_buffer("curve", torch.zeros(TERMS, num_classes))
        self.register_buffer("ages", torch.zeros(2))  # the curve is flat beyond them
        self.register_buffer("youngest_patient", torch.tensor(1000.0))  # until there is a curve, age counts for nothing
        self.register_buffer("forms", torch.zeros(2, num_classes + others + 1, num_classes))  # without age, and with

    def measured(self, standardised: Tensor) -> Tensor:
        return standardised[:, self.others : self.others + self.structures]

    def evidence(self, logits: Tensor, standardised: Tensor) -> Tensor:
        return torch.cat([logits, self.measured(standardised)], dim=1) @ self.evidence_weight

    def expected(self, numeric: Tensor) -> Tensor:
        """The evidence in a healthy person of each age and sex."""
        age = numeric[:, -2].nan_to_num().clamp(self.ages[0], self.ages[1])
        return curve_terms(age, numeric[:, -1]) @ self.curve

    def form_inputs(self, evidence: Tensor, standardised: Tensor) -> Tensor:
        return torch.cat([evidence, standardised[:, : self.others], torch.ones_like(evidence[:, :1])], dim=1)

    def forward(self, logits: Tensor, numeric: Tensor, standardised: Tensor) -> Tensor:
        evidence = self.evidence(logits, standardised)
        stacked = (self.form_inputs(evidence, standardised) @ self.forms[0]).float()
        if self.age_curve:
            for_age = self.form_inputs(evidence - self.expected(numeric), standardised) @ self.forms[1]
            stacked = stacked + weight_of_age(numeric[:, -2:-1], self.youngest_patient) * (for_age - stacked)
        return torch.where(self.is_fitted, stacked, logits)
