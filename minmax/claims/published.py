"""The values that the papers, their talks and a poster publish, keyed by variant name."""

RUN_COUNT = 20  # the run count of each result of Keswani et al.; assumed for MNIST, where the talk gives none

# The fraction of runs that learned 1, 2, 3 and 4 modes. Both accept/reject variants map to the paper's one.
MIXTURE_MODES = {
    "released": (0.0, 0.15, 0.15, 0.70),
    "stated": (0.0, 0.15, 0.15, 0.70),
    "gda": (0.95, 0.05, 0.0, 0.0),
    "gda-k6": (0.05, 0.75, 0.0, 0.20),
    "omd": (0.80, 0.20, 0.0, 0.0),
    "unrolled": (0.75, 0.15, 0.10, 0.0),
}

# The fraction of runs that generate both digits at iteration 1,000.
MNIST_BOTH_DIGITS = {"released": 1.0, "stated": 1.0, "annealed": 1.0, "gda": 0.22}

# The Inception score's mean and standard deviation, by iteration.
CIFAR_SCORES = {
    "released": {5000: (2.71, 0.28), 25_000: (4.10, 0.35), 50_000: (4.68, 0.39)},
    "gda": {5000: (2.80, 0.52), 25_000: (4.28, 0.77), 50_000: (4.51, 0.86)},
    "omd": {5000: (1.60, 0.18), 25_000: (1.73, 0.25), 50_000: (1.96, 0.26)},
}

# The values below are approximate: they were read from the plots of Adolphs et al., whose eigenvalues are by
# power iteration on the GANs, and by an unnamed solver in Figure 4.

# Figure 4: the mean λx over the last tenth of the epochs.
CESP_ROBUST_MIN_EIG_X = {"gda": 1.0, "cesp": 11.0}

# Figure 5: the smoothed curves, at CESP_GAN_STEPS.
CESP_GAN_STEPS = range(0, 10_001, 500)
# fmt: off
CESP_GAN_CURVES: dict[str, dict[str, tuple[float, ...]]] = {
    "paper-gda": {
        "min_eig_x_power": (
            0, 0, -0.04, -0.31, -0.77, -0.33, -0.41, -0.58, -0.39, -0.26, -0.16,
            -0.07, -0.07, -0.02, -0.01, -0.01, -0.01, -0.1, -0.12, -0.03, -0.02,
        ),
        "max_eig_y_power": (
            -1, -1, -12, -37, -42, -40, -58, -68, -64, -56, -51,
            -57, -67, -53, -35, -36, -31, -46, -46, -51, -64,
        ),
        "grad_norm_squared": (
            3.3, 2.2, 3.3, 8.4, 11.8, 11.0, 10.4, 8.4, 5.0, 4.1, 4.8,
            4.8, 3.6, 2.2, 1.7, 1.7, 1.5, 1.9, 1.9, 1.3, 1.1,
        ),
    },
    "paper-power": {
        "min_eig_x_power": (
            0, 0, -0.06, -0.18, -0.2, -0.05, -0.06, -0.08, -0.04, 0, 0,
            0, 0, 0, 0, 0, -0.01, 0, 0, 0, 0,
        ),
        "max_eig_y_power": (
            -1, -1, -12, -35, -39, -27, -41, -51, -35, -9, -2,
            -14, -15, -4, -8, -11, -19, -10, -5, -7, 0,
        ),
        "grad_norm_squared": (
            3.4, 2.5, 3.7, 6.4, 5.7, 3.6, 2.8, 1.7, 0.6, 0.2, 0.1,
            0.1, 0.1, 0.1, 0.1, 0.4, 0.8, 0.8, 0.4, 0.2, 0.1,
        ),
    },
}
# fmt: on
# Summaries of the same plots at their full resolution, defined as in the claims' rules.
CESP_GAN_GRADIENT_RATIO = {"paper-gda": 0.11, "paper-power": 0.024}
CESP_GAN_NEGATIVE_CURVATURE = {"paper-gda": 0.19, "paper-power": 0.04}
CESP_GAN_MAX_EIG_Y = {"paper-gda": -45.0, "paper-power": -8.0}

# Figure 7: the mean of −λx over the second half. The plot cuts off the baseline's spikes at −2.
CESP_TWO_LOSS_NEGATIVE_CURVATURE = {"gda": 0.89, "cesp-power": 0.16}
