"""The README's findings. Each is written once, beside the conditions that the records must meet."""

import textwrap
from typing import Any

from minmax.claims.evidence import Estimate, format_number
from minmax.claims.stats import ALPHA, format_estimate
from minmax.errors import UserError

ReportData = dict[str, Any]  # from `paper.collect_report_data`
Finding = tuple[str, bool]  # its text, and whether the records support it
LINE_WIDTH = 120


def format_findings(data: ReportData) -> str:
    """Return the findings as a Markdown list, or raise a `UserError` if `data` contradicts one."""
    items = []
    for number, describe_finding in enumerate(FINDINGS, 1):
        text, holds = describe_finding(data)
        if not holds:
            raise UserError(f"This finding in {__name__} no longer follows from the records: {text}")
        items.append(textwrap.fill(f"{number}. {text}", LINE_WIDTH, subsequent_indent="   "))
    return "\n".join(items)


def _get_estimates(data: ReportData, claim_id: str) -> dict[str, Estimate]:
    return {name: Estimate(**fields) for name, fields in data["claims"][claim_id]["estimates"].items()}


def _are_replicated(data: ReportData, *claim_ids: str) -> bool:
    return all(data["claims"][claim_id]["verdict"] == "replicated" for claim_id in claim_ids)


def _describe_accept_reject_toys(data: ReportData) -> Finding:
    text = (
        "**Accept/reject solves its paper's two-dimensional examples, where GDA fails.** But GDA solves them "
        "too if the maximiser takes six steps per iteration, so they do not show that rejecting steps helps."
    )
    distances = [_get_estimates(data, name)["control_distance"].value for name in ("toy-f1", "toy-f3")]
    return text, _are_replicated(data, "toy-f1", "toy-f2", "toy-f3") and max(distances) < 1e-3


def _describe_mixture(data: ReportData) -> Finding:
    released, stated = (_get_estimates(data, f"mixture-{name}") for name in ("released", "stated"))
    rate, baseline, lead = (released[name] for name in ("headline", "baseline", "lead"))
    text = (
        "**On a mixture of four Gaussians the advantage is far smaller than published.** Accept/reject finds "
        f"all four modes in {rate.value:.0%} of {released['seed_count'].value} runs, and GDA with six "
        f"maximiser steps in {baseline.value:.0%}; the paper has {rate.published:.0%} and "
        f"{baseline.published:.0%}. Our difference, {format_estimate(lead)} points, is borderline. Of "
        f"{released['threshold_count'].value} thresholds for counting a mode, {released['win_count'].value} "
        f"(including this one) favour accept/reject and {released['loss_count'].value} GDA, by one-sided "
        "tests. These runs follow the authors' mixture code, which keeps steps that *raise* f, reversing "
        "their stated rule. With the stated rule, no run finds all four."
    )
    is_smaller = released["lead_p"].value < ALPHA and released["lead_gap"].value < 0
    is_borderline = abs(lead.low or 0) < 0.02 and released["win_p"].value < ALPHA
    return text, is_smaller and is_borderline and stated["headline"].value == 0


def _describe_mnist(data: ReportData) -> Finding:
    released = _get_estimates(data, "mnist-released")
    coin = data["comparisons"]["mnist coin gda success"]
    tuned_rate = data["comparisons"]["mnist gda-tuned released-tuned success"]["variant"]["value"]
    text = (
        "**On MNIST's digits 0 and 1, accept/reject reduces collapse, but so do simpler changes.** It ends "
        f"with both digits in {released['headline'].value:.0%} of {released['seed_count'].value} runs, "
        f"against {released['baseline'].value:.0%} for GDA. Rejecting as often, at random, gives "
        f"{coin['variant']['value']:.0%}, and tuning GDA's learning rates gives {tuned_rate:.0%}."
    )
    coin_helps = coin["corrected_p_value"] < ALPHA and coin["difference"]["value"] > 0
    return text, released["win_p"].value < ALPHA and coin_helps and tuned_rate >= released["headline"].value


def _describe_cesp_toy(data: ReportData) -> Finding:
    undesired, robust = _get_estimates(data, "cesp-undesired"), _get_estimates(data, "cesp-robust")
    text = (
        f"**CESP solves its paper's two-dimensional example.** From {undesired['headline'].value:.0%} of the "
        "starting points GDA converges to a non-solution; CESP always reaches the solution. On the paper's "
        "robust classifier, with settings that we had to choose, CESP improves the curvature marginally, and "
        "never reaches the local minimum that the paper reports."
    )
    is_marginal = robust["difference"].value > 0 and robust["cesp_positive_count"].value == 0
    return text, _are_replicated(data, "cesp-undesired", "cesp-escapes") and is_marginal


def _describe_cesp_gan(data: ReportData) -> Finding:
    gda, cesp = data["gan"]["paper-gda"], data["gan"]["paper-power"]
    distance_ratio = cesp["energy_distance"] / gda["energy_distance"]
    text = (
        "**On an MNIST GAN, CESP reduces negative curvature as published, but the images are far worse than "
        f"GDA's.** f flattens as the discriminator wins: over {cesp['seed_count']} runs, discriminator "
        f"accuracy ends at {cesp['accuracy']:.1%}, against {gda['accuracy']:.1%} with GDA. The energy "
        f"distance to real images is {distance_ratio:.1f} times GDA's. With another reading of the "
        "paper's settings, one run neither reduces curvature nor worsens images."
    )
    is_flatter = abs(cesp["min_eig_x"]) < abs(gda["min_eig_x"]) / 2
    is_worse = cesp["accuracy"] > 0.995 and distance_ratio > 3
    text_gda, text_cesp = data["gan"]["text-gda"], data["gan"]["text-power"]
    has_no_effect = all(text_cesp[name] <= text_gda[name] for name in ("min_eig_x", "energy_distance"))
    return text, _are_replicated(data, "cesp-gan-x") and is_flatter and is_worse and has_no_effect


def _describe_eigenvalue_error(data: ReportData) -> Finding:
    by_power, converged = (data["gan"]["paper-gda"][name] for name in ("max_eig_y_power", "max_eig_y"))
    text = (
        "**That GAN's discriminator is not at a maximum, although the paper reports that it is.** Its "
        "Hessian's largest eigenvalue would have to be negative. On our GDA runs, the authors' eigensolver "
        f"gives {format_number(by_power, '.2g')}, because it returns the most negative eigenvalue instead. "
        f"The largest is {converged:+.2g}, and is positive with CESP too."
    )
    return text, by_power < -10 and converged > 0 and data["gan"]["paper-power"]["max_eig_y"] > 0


FINDINGS = (
    _describe_accept_reject_toys,
    _describe_mixture,
    _describe_mnist,
    _describe_cesp_toy,
    _describe_cesp_gan,
    _describe_eigenvalue_error,
)
