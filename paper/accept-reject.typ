#import "layout.typ": *

= Results: the accept/reject algorithm <accept-reject-results>

== Three functions of two variables

#let (f1, f2, f3) = ("toy-f1", "toy-f2", "toy-f3").map(get-estimates)

$F_1 = -3x^2 - y^2 + 4x y$ and $F_3 = (4x^2 - (y - 3x + 0.05x^3)^2 - 0.1y^4) e^(-(x^2 + y^2) slash 100)$ have their global
min-max at the origin. $F_2 = 3x^2 + y^2 + 4x y$ has none, because $y$ can raise it without limit. The claim is that
accept/reject gets all three right, and that GDA and OMD do not. Every run starts at $(5.5, 5.5)$ with step size 0.05.
Proposals are Gaussian with standard deviation 0.5, and $epsilon = 0.001$, $delta = 0.03$ and $omega = 1 slash 21$.

All three claims are #state-verdict("replicated", "toy-f1", "toy-f2", "toy-f3") (@toys). Accept/reject ends within 0.5 of
the origin in #format-rate(f1.headline) of runs on $F_1$ and #format-rate(f3.headline) on $F_3$. On $F_2$ it reports an
unbounded ascent in #format-rate(f2.headline), while both baselines stop where $y$ is at a minimum.

The figure does not show that the acceptance test is the cause, because accept/reject also takes many more ascent steps
than the baselines. We added GDA with $k = 6$ as a control.
#require((f1, f3).all(toy => toy.control_distance.value < 0.001))[It ends within 0.001 of the origin on both $F_1$ and
  $F_3$.] Accept/reject refuses gains under $delta$, so its median run stops #format-number(f1.median_distance.value) and
#format-number(f3.median_distance.value) away.

#image-figure("toys")[Accept/reject reaches the solution (the origin) of $F_1$ and $F_3$, where GDA and OMD diverge or
  cycle. So does our control in the last column, GDA with six ascent steps and no acceptance test.]

== The theorem

#let (equilibrium, dimension) = ("equilibrium", "dimension").map(get-estimates)

*Equilibrium.* At each end point on $F_1$ and $F_3$ we measure the gradient in $y$, and count how many new proposals
gain $delta$. #format-rate(equilibrium.headline) of the end points pass this test, #format-percent(equilibrium.refuted.value)
fail it, and the rest are too close to call: #state-verdict("partly", "equilibrium"). Some failures are to be expected
from the halting rule as the talk states it. A point where proposals succeed with probability $omega$ has
$1 slash omega$ rejections in a row with probability about $1 slash e$. Also, $F_1$ is unbounded, so the theorem does not
strictly cover it.

*Dimension.* The talk has no experiment on this claim, so the test is ours. We sum weighted copies of $F_1$ over $d$
coordinates and divide by $1 + norm((x, y))^2 slash 10$, which keeps the bound $b$ and the smoothness fixed. With gradient
proposals, a run evaluates $f$ or its gradient #format-count(dimension.gradient_calls_min_d.value) times at $d = 10$ and
#format-count(dimension.gradient_calls_max_d.value) times at $d = 10^6$: #state-verdict("replicated", "dimension")
(@dimension). The theorem bounds the cost of halting, and says nothing about the value reached.
#require(dimension.gaussian_value_max_d.value > 0.99 * dimension.gaussian_initial_value_max_d.value)[With Gaussian
  proposals in a million dimensions, the algorithm halts at its starting value.]

#image-figure("dimension")[The number of evaluations of $f$ and its gradient (oracle calls) is nearly constant in the
  dimension with gradient proposals. With Gaussian proposals it falls, because the run halts without progress. The min-max value is 0.]

== A mixture of four Gaussians

#let (released, stated, baselines) = ("released", "stated", "baselines").map(name => get-estimates("mixture-" + name))

A small GAN trains for 1,500 iterations on four narrow modes in the plane. The paper's headline is that accept/reject
learns all four in #format-percent(released.headline.published) of 20 runs, and the best baseline, GDA with $k = 6$, in
#format-percent(released.baseline.published). The authors counted modes by eye. By a rule fixed before these runs, we count
a mode if at least 2% of 5,120 samples lie within 0.25 of it.

The baselines' rates are #state-verdict("replicated", "mixture-baselines") (@mixture-modes), though the paper's 20 runs
could reveal only a large difference. With the released test, accept/reject learns all four modes in
#format-rate(released.headline) of #released.seed_count.value runs, and GDA with $k = 6$ in #format-rate(released.baseline)
of #released.baseline_seed_count.value. That is a lead of #format-lead(released.lead) percentage points,
#require(calc.abs(released.lead.low) < 0.02)[which is borderline]
(one-sided #format-p(released.win_p.value)) and
#require(released.lead_p.value < 0.05 and released.lead_gap.value < 0)[is significantly less than the published]
#format-points(released.lead.published) (#format-p(released.lead_p.value)).
By our rule the claim is #state-verdict("partly", "mixture-released"). We chose to test the lead after seeing the first 60 seeds, and then
fixed the total at 200. The 140 later seeds alone give #format-lead(released.new_seeds_lead).

Which method is ahead depends on how modes are counted (@mixture-profile). We test #released.threshold_count.value thresholds:
1%, 2% or 5% of the samples, within 0.1 or 0.25. Accept/reject is significantly ahead (one-sided) at #released.win_count.value of them,
and significantly behind at #released.loss_count.value.
#require(released.lead_1pct_r025.value > 0 and released.lead_5pct_r010.high < 0)[Lenient counting favours accept/reject, and
  strict counting favours GDA], whose modes are sharper.

With the stated test, accept/reject learns all four modes in #format-rate(stated.headline) of runs:
#state-verdict("not replicated", "mixture-stated"). The two tests differ in their sign, in what they undo, and in what
they compare with. @ablation-section separates these.

#table-figure("mixture-modes")[#require(released.headline.high < released.headline.published)[At our threshold, both
  versions of accept/reject learn four modes less often than published.]]
#image-figure("mixture-profile")[Accept/reject leads GDA with $k = 6$ only under lenient counting. It falls behind when a mode
  must hold more samples or be sharper.]
#image-figure("mixture-samples")[Samples during training, from each variant's lowest seed. One run does not show a rate:
  see @mixture-modes.]

== Zeros and ones of MNIST

#let (released, stated, annealed) = ("released", "stated", "annealed").map(name => get-estimates("mnist-" + name))

A GAN of dense layers trains for 1,000 iterations on the digits 0 and 1. The claim is that accept/reject ends with both
digits in every run, and GDA in #format-percent(released.baseline.published). We label 1,000 samples with a logistic
regression fitted to the real digits, and say that a run has both if the rarer one makes up 5%.

#require((released, stated, annealed).all(rates => rates.win_count == rates.threshold_count))[Every version of accept/reject
  beats GDA at thresholds of 1%, 5% and 10%] (@mnist-profile). GDA has both digits in #format-rate(released.baseline) of runs. The
released test has them in #format-rate(released.headline) and the stated one in #format-rate(stated.headline), which is less
than published: #state-verdict("partly", "mnist-released", "mnist-stated"). The annealed test has
#format-rate(annealed.headline), which 20 runs cannot tell from the published rate:
#state-verdict("replicated", "mnist-annealed"). The shortfall may be in our threshold. At 1%, the released test has
#format-rate(released.rate_1pct) and GDA #format-rate(released.baseline_1pct),
#require(released.rate_1pct.value >= 0.85 and calc.abs(released.baseline_1pct.value - 0.22) < 0.1)[close to the paper.]

The claim is about one moment of training. In the 10,000-iteration runs stored with the authors' code, GDA's collapse
near iteration 1,000 later recedes.

#image-figure("mnist-profile")[Accept/reject ends with both digits more often than GDA. The published rates are closest to
  ours when 1% of the samples is enough for the rarer digit.]
#image-figure("mnist-ones")[The fraction of ones among the samples during training. GDA ends near one extreme, with a
  single digit.]

== CIFAR-10

#let cifar = get-estimates("cifar-5000")

The paper compares _Inception scores_, a measure of sample quality and variety, at 5,000, 25,000 and 50,000 iterations. From
its table we derive these claims: accept/reject scores about as GDA does, both beat OMD, and accept/reject varies less
between runs than GDA.
Its OMD baseline has other networks and another loss than the other two.

A full run takes about a day of one processor core, and we have only a few runs to iteration 5,000 (@cifar-scores). That
claim is #state-verdict("inconclusive", "cifar-5000"), and the other three are
#state-verdict("not run", "cifar-25000", "cifar-50000", "cifar-spread"). We score with the authors' protocol (_released_:
groups of 100 images, without the network's preprocessing) and with the _standard_ one. Our Inception weights are not the
authors', so only differences between methods are comparable with the paper.

#table-figure("cifar-scores")[These reduced runs are too few to rank the methods. FID is the Fréchet Inception distance, for
  which lower is better.]

== What does the acceptance test add? <ablation-section>

#let compare-mixture(variant) = get-comparison("mixture", variant, "released")
#let (forward, coin, tuned) = ("forward", "coin", "gda-tuned").map(compare-mixture)
#let (mnist-coin, coin-gda) = (get-comparison("mnist", "coin", "released"), get-comparison("mnist", "coin", "gda"))
#let mnist-tuned = get-comparison("mnist", "gda-tuned", "released-tuned")

This section goes beyond the paper, and changes no verdict. We alter one part of the released algorithm at a time, at an
equal number of gradients (@ablation-table). All $p$-values here have Holm's correction for multiple comparisons.

*On the mixture, the reversed sign matters.* Giving the test its stated sign changes the rate of four modes by
#format-lead(forward.difference) points
(#require(is-significant(forward) and forward.difference.value < 0, format-p(forward.corrected_p_value))). Replacing the
test by random acceptance at the same rate (a _coin_) changes it by #format-lead(coin.difference)
(#format-p(coin.corrected_p_value))#require(not is-significant(coin))[, which does not survive the correction].

*On MNIST, a coin also prevents collapse.* It gives both digits in #format-rate(mnist-coin.variant) of runs,
#require(is-significant(coin-gda) and coin-gda.difference.value > 0)[far more than GDA]
(#format-p(coin-gda.corrected_p_value)). Its difference from the released test is #format-lead(mnist-coin.difference) points,
#require(not is-significant(mnist-coin))[so these runs neither show nor exclude a further benefit of the test itself].

*With tuned learning rates, GDA does at least as well in our runs.* We searched over both methods' learning rates, on other
seeds. On the mixture the search kept the paper's rates for accept/reject, and lowered the generator's rate for GDA with
$k = 6$. That GDA learns four modes in #format-rate(tuned.variant) of runs, against #format-rate(tuned.baseline)
(#require(is-significant(tuned) and tuned.difference.value > 0, format-p(tuned.corrected_p_value))). On MNIST, tuned GDA has
both digits in #format-rate(mnist-tuned.variant) of runs, and tuned accept/reject in
#require(mnist-tuned.difference.value >= 0, format-rate(mnist-tuned.baseline)).

#table-figure("ablation-table")[Of the variants shown, only tuned GDA is significantly better than the released algorithm.
  _Two batches_ and _one batch_ keep the reversed sign, and compare with $f$ just before the step, on a new or on the same
  batch. _Moments_ are those of the Adam optimiser. Two further comparisons, between other pairs of rows, count in the
  correction.]

#let recommended = get-comparison("mixture", "recommended", "gda-tuned")
#let recommended-mnist = get-comparison("mnist", "recommended", "gda-tuned")

We also searched for a setting to recommend, `minmax.recommended`. The best had no acceptance test: it is GDA with a
weight decay on the discriminator that fades over the run. It learns four modes in #format-rate(recommended.variant) of
runs, against #format-rate(recommended.baseline) for tuned GDA (#format-p(recommended.corrected_p_value)), and both digits
in #format-rate(recommended-mnist.variant) against #format-rate(recommended-mnist.baseline). Its search was larger, with
#data.search.additions settings against #data.search.gda for GDA, and followed an exploration that was not logged.
`notebooks/recommended.py` tests it on other mixtures and data scales.

#place.flush()
