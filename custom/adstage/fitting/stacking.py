"""Fitting a stack: the shares of image and structures, the curve of healthy people, and its two forms."""

import copy

import torch
from torch import Tensor

from adstage.data.views import Views
from adstage.fitting.regression import fit_logits, spread_of
from adstage.networks.classifier import Classifier, Member
from adstage.networks.stack import TERMS, Stack, curve_terms
from adstage.stats.scores import ScanScores, score


def _image_logits(member: Member, scores: ScanScores) -> Tensor:
    return (scores.logits * member.temperature - member.offset).float()


def _evidence_weight(logits: Tensor, measured: Tensor, labels: Tensor, share: float) -> Tensor:
    """Each part is brought to a spread of 1. The shares are fixed, since a network flatters its training people."""
    classes = logits.shape[1]
    image = (torch.eye(classes) - 1 / classes) / spread_of(logits)
    if not measured.shape[1]:
        return image
    weight = fit_logits(measured, labels, classes)[:-1]
    return torch.cat([(1 - share) * image, share * weight / spread_of(measured @ weight)])


def _fit_form(stack: Stack, evidence: Tensor, standardised: Tensor, labels: Tensor) -> Tensor:
    return fit_logits(stack.form_inputs(evidence, standardised)[:, :-1], labels, evidence.shape[1])


def _fit_curve(stack: Stack, evidence: Tensor, numeric: Tensor) -> None:
    """On healthy people with an age. A term that does not vary, such as sex among women only, stays out of the fit."""
    terms = curve_terms(numeric[:, -2], numeric[:, -1])[:, 1:]
    slopes = torch.linalg.pinv(terms - terms.mean(0), rtol=1e-4) @ (evidence - evidence.mean(0))
    stack.curve.copy_(torch.cat([(evidence - terms @ slopes).mean(0, keepdim=True), slopes]))
    stack.ages.copy_(torch.stack(numeric[:, -2].aminmax()))


def fit_stack(
    classifier: Classifier, scores: ScanScores, *, young: Views, share: float
) -> tuple[Classifier, ScanScores]:
    """Fit the stack on training and validation people. A model that is being fine-tuned keeps the one it has.

    Args:
        young: further healthy people, for the curve alone.
        share: of the measured structures in the evidence.
    """
    if (given := classifier.each_member()[0].stack) is None or given.is_fitted:
        return classifier, scores
    fitted = copy.deepcopy(classifier).cpu()
    member = fitted.each_member()[0]
    stack = member.stack
    assert stack is not None
    logits, numeric, labels = _image_logits(member, scores), scores.views.numeric, scores.views.labels
    standardised = member.standardise(numeric)
    stack.evidence_weight.copy_(_evidence_weight(logits, stack.measured(standardised), labels, share))
    evidence = stack.evidence(logits, standardised)
    stack.forms[0] = _fit_form(stack, evidence, standardised, labels)

    if stack.age_curve:
        has_age = numeric[:, -2].isfinite()
        healthy, patients = has_age & (labels == 0), has_age & (labels > 0)
        of_young = stack.evidence(_image_logits(member, score(classifier, young)), member.standardise(young.numeric))
        if healthy.sum() > TERMS and patients.any():
            _fit_curve(stack, torch.cat([evidence[healthy], of_young]), torch.cat([numeric[healthy], young.numeric]))
            for_age = evidence - stack.expected(numeric)
            stack.forms[1] = _fit_form(stack, for_age[has_age], standardised[has_age], labels[has_age])
            stack.youngest_patient.copy_(numeric[patients, -2].min())
    stack.is_fitted.fill_(True)
    member.offset.zero_()
    member.temperature.fill_(1)
    stacked = ScanScores(scores.views, member.finish(logits, numeric).double())
    return fitted.to(given.forms.device), stacked
