"""Factories of synthetic records, which have only the fields that the rules and the report read."""

from minmax.claims import published
from minmax.experiments import get_paper_variants, get_variants
from minmax.runs.checksums import hash_json
from minmax.runs.settings import apply_overrides, serialize_settings


def make_record(experiment, method, seed=0, metrics=None, curves=None, status="finished", **overrides):
    fields = {
        "format": 1,
        "experiment": experiment,
        "method": method,
        "seed": seed,
        "protocol": not overrides,
        "settings": serialize_settings(apply_overrides(get_variants(experiment)[method], overrides)),
        "data": "synthetic",
        "environment": {"device": "cpu", "hardware": "A processor", "threads": 1, "torch": "2"},
        "status": status,
        "metrics": metrics or {},
        "curves": curves or {},
        "samples": {},
        "seconds": 60,
    }
    return add_checksum(fields | {"id": hash_json(fields)})


def add_checksum(fields):
    body = {name: value for name, value in fields.items() if name != "checksum"}
    return body | {"checksum": hash_json(body)}


def make_toy_records(n=100, near_count=100, unbounded=100, improved=(), baseline=3.0, curvature=2.0):
    """Make toy records. `improved` has the improving proposal counts of the first seeds; the rest have 0."""

    def make_metrics(seed):
        final_metrics = {"distance": 0.1 if seed < near_count else 2.0, "grad_norm_y": 1e-4}
        final_metrics["improved"] = improved[seed] if seed < len(improved) else 0
        return {
            "F1": final_metrics,
            "F2": {"status": "unbounded" if seed < unbounded else "converged"},
            "F3": final_metrics,
        }

    final_metrics = {"farthest_in_last_quarter": baseline, "status": "converged", "max_eig_y": curvature}
    baselines = [
        make_record("toys", variant, 0, dict.fromkeys(("F1", "F2", "F3"), final_metrics))
        for variant in ("gda", "omd")
    ]
    return [make_record("toys", "stated", seed, make_metrics(seed)) for seed in range(n)] + baselines


def make_mode_metrics(has_four_modes):
    fractions = [0.25] * 4 if has_four_modes else [1, 0, 0, 0]
    values = {"modes": 4 if has_four_modes else 1, "on_target": 1, "accepted": 0.5}
    return values | {"share_within": {"0.25": fractions, "0.1": fractions}}


def make_mixture_records(n=60, **four_modes):
    """Make mixture records. Each keyword is a variant's count of four-mode runs; None omits the variant."""
    counts = {
        variant: four_modes.get(variant.replace("-", "_"), 0) for variant in get_paper_variants("mixture")
    }
    present = {variant: count for variant, count in counts.items() if count is not None}
    return [
        make_record("mixture", variant, i, make_mode_metrics(i < k))
        for variant, k in present.items()
        for i in range(n)
    ]


def make_headline_records(released, gda_k6, seeds=range(200), **other_counts):
    """Make mixture records with `seeds` of released and gda-k6, of which the lowest have four modes."""
    extended = ("released", "gda-k6")
    others = [record for record in make_mixture_records(**other_counts) if record["method"] not in extended]
    return others + [
        make_record("mixture", variant, seed, make_mode_metrics(seed < count))
        for variant, count in zip(extended, (released, gda_k6), strict=True)
        for seed in seeds
    ]


def make_mnist_records(n=20, **success_counts):
    return [
        make_record("mnist", variant, i, {"both_digits": i < count, "ones": 0.5 * (i < count)})
        for variant, count in success_counts.items()
        for i in range(n)
    ]


def make_cifar_records(n=5, shift=None, spread=None, **overrides):
    """Make records whose scores are evenly spaced within `spread` of the published mean plus `shift`."""
    records = []
    for variant, columns in published.CIFAR_SCORES.items():
        for seed in range(n):
            offset = (shift or {}).get(variant, 0) + (spread or {}).get(variant, 0.1) * (
                2 * seed / max(n - 1, 1) - 1
            )
            curve = [[t, mean + offset] for t, (mean, _) in columns.items() if t <= overrides.get("steps", t)]
            curves = {"score_released": curve, "score_standard": curve}
            real = {"real_score_released": 6.0, "real_score_standard": 10.0}
            curves |= {name: [[t, score] for t, _ in curve] for name, score in real.items()}
            records.append(make_record("cifar", variant, seed, real, curves, **overrides))
    return records


def make_dimension_records(calls=(600,) * 6, value=0.01, n=3):
    metrics = {"d": [10**i for i in range(1, 7)], "calls": list(calls), "status": ["converged"] * 6}
    metrics |= {"bound": [10**5] * 6, "first_value": [1.0] * 6, "value": [value] * 6}
    return [
        make_record("dimension", variant, seed, metrics)
        for variant in get_paper_variants("dimension")
        for seed in range(n)
    ]


def mark_diverged(fields):
    return add_checksum(fields | {"status": "diverged", "metrics": {"steps": 25}, "curves": {}})


def make_all_records():
    """Make records on which every claim of Keswani et al. replicates."""
    ratio = {variant: published.CIFAR_SCORES[variant][50_000][1] for variant in ("released", "gda")}
    gans = make_headline_records(released=140, gda_k6=40, stated=42)
    gans += make_mnist_records(released=20, stated=20, annealed=20, gda=4)
    return make_toy_records() + gans + make_cifar_records(20, spread=ratio) + make_dimension_records()
