#import "layout.typ": *

= Results: CESP

Figure numbers after "Fig." are those of Adolphs et al. and their supplement. Values that we attribute to a plot were read
from it, and are approximate.

== A stable point that is not a local saddle

#let (undesired, escapes, noise, one-step) = ("undesired", "escapes", "noise", "one-step").map(name => {
  get-estimates("cesp-" + name)
})

The paper's example, $f = 2x^2 + y^2 + 4x y + 4 / 3 y^3 - 1 / 4 y^4$, has three stationary points: $z_0 = (0, 0)$,
$z_1 = (-2 - sqrt(2), 2 + sqrt(2))$ and $z_2 = (-2 + sqrt(2), 2 - sqrt(2))$. Only $z_1$ is a local saddle. At $z_0$, $y$ is
at a minimum, yet GDA is stable there.

GDA ends at $z_0$ from #undesired.origin_count.value of the #undesired.start_count.value starts of the released code's grid.
#require((escapes.headline, escapes.adagrad, escapes.fine_map, escapes.fine_map_adagrad).all(rate => rate.value == 1))[CESP
  ends at $z_1$ from all of them, and from all #format-count(escapes.fine_map_start_count.value) of a finer grid, with plain
  steps (Figs. 3 and 6) and with Adagrad (our test of Lemma 10)]: see @cesp-toy and @cesp-toy-basins. Lemma 9 says that one CESP step leaves a small
enough neighbourhood of a point like $z_0$. It does so from #format-percent(one-step.headline.value) of
#format-count(one-step.start_count.value) starts, where a GDA step does from #format-percent(one-step.gda.value). These
three claims are #state-verdict("replicated", "cesp-undesired", "cesp-escapes", "cesp-one-step").

The paper also says that small perturbations of the gradient cannot avoid convergence to $z_0$. Fig. 1b shows one path each
for Gaussian noise with $sigma$ = 0, 1 and 5. Over 10,000 steps, #format-rate(noise.sigma_1) of our runs end nearer $z_0$
than $z_1$ at $sigma = 1$, #require(noise.sigma_1.value >= 0.95)[which agrees]. At $sigma = 5$
#require(noise.sigma_5.high < 0.5)[only #format-rate(noise.sigma_5) do, so the plotted path is possible but not typical]
(@cesp-noise). Our rule covers all three levels, so the claim is #state-verdict("not replicated", "cesp-noise"), but only at
the largest. The paper's weaker statement, that noise does not guarantee escape, holds at all three. It gives no run length, and we take $sigma$ as the standard deviation, as its code does.

#image-figure("cesp-toy")[From $(-3, -1)$, GDA converges to $z_0$, and CESP to the local saddle $z_1$.]
#image-figure("cesp-toy-basins")[GDA has a large basin of attraction around $z_0$. With CESP, every start leads to $z_1$.]
#image-figure("cesp-noise")[Weak gradient noise leaves GDA at $z_0$. At $sigma = 5$, the paper's strongest level, most runs escape.]

== A robust classifier

#let robust = get-estimates("cesp-robust")

A small network classifies the Wisconsin breast-cancer data, against an adversary that reweights the examples. The claim
(Fig. 4) is that CESP reaches a point with $lambda_x > 0$ more reliably than GDA; its plotted mean is about
#format-number(robust.headline.published) over the last tenth of the run. The paper gives no width, penalty, step sizes or $rho$, and the released code
lacks this experiment. We fixed our own before running the reported seeds, so a difference may be due to them.

The Hessian is small enough to compute exactly.
#require(robust.cesp_positive_count.value == 0 and robust.gda_positive_count.value == 0)[$lambda_x$ ends slightly negative in
  all 20 runs of both methods]: #format-mean(robust.headline) with CESP and #format-mean(robust.gda) with GDA
(@cesp-robust). We judge CESP with Lanczos here: the paper describes only power iteration, but names no solver for this
experiment. CESP's $lambda_x$ is higher
than GDA's on average (paired, one-sided #format-p(robust.p_value.value)), which by our rule makes the
claim #state-verdict("partly", "cesp-robust"). No run has the published sign, and the evidence of a gain is weak:
#require(robust.difference.low < 0)[the two-sided interval of the difference includes zero], and
#require(robust.power_variant.value <= robust.gda.value)[CESP trained with power iteration shows no gain].
#require(robust.gda_by_power.low > 0 and robust.cesp_by_power.low > 0)[The released power iteration reports a positive
  $lambda_x$ for both methods.]

#image-figure("cesp-robust")[The exact $lambda_x$ approaches zero from below with every method, and never turns positive.]

== Curvature in a GAN on MNIST <gan-section>

#let (gda, power, lanczos) = ("paper-gda", "paper-power", "paper-lanczos").map(name => data.gan.at(name))

Fig. 5 follows a GAN with one hidden layer for 10,000 iterations. We take $x$, the minimiser, to be the generator,
although the paper's Eq. 32 gives that name to the discriminator's weights. The paper reads three things from it: the falling
gradient indicates that both methods converge; both end with $lambda_y < 0$; and CESP brings $lambda_x$ to zero faster, with
fewer and smaller spikes. We put the supplement's $eta = 0.01$ and $1 slash (2 rho) = 0.05$ into the released code's scheme, which multiplies the
step and the curvature step by 10 for the generator. We chose that reading because a trial run of GDA then had the figure's
shape. We run the baseline, which is GDA with Adagrad for the generator; CESP with the released power iteration, which is
the variant judged; and CESP with four Lanczos iterations a step. #require(gda.seed_count == power.seed_count and lanczos.seed_count == power.seed_count)[Each has #power.seed_count seeds.] A _final_ value is a run's median over its last quarter,
averaged over the seeds.

#let (gradient, x-curvature, y-curvature) = ("gradient", "x", "y").map(name => get-estimates("cesp-gan-" + name))

*CESP reduces the negative curvature, as published.* Measured by the released power iteration, our mean eigenvalue curves follow those of
Fig. 5 (@cesp-gan-curvature). We summarise a run by its _negative curvature_, the mean of $max(-lambda_x, 0)$. By power
iteration that is #format-number(x-curvature.gda_by_power.value) with GDA and #format-number(x-curvature.cesp_by_power.value) with CESP, where the
paper's curves give #format-number(x-curvature.gda_by_power.published) and #format-number(x-curvature.cesp_by_power.published).
Lanczos, run to convergence, finds more: #format-number(x-curvature.gda.value) and #format-number(x-curvature.cesp.value).
#require(calc.max(x-curvature.p_value_by_power.value, x-curvature.p_value_converged.value) < 0.01)[Both reductions are significant
  (paired, one-sided $p < 0.01$)], so the claim is #state-verdict("replicated", "cesp-gan-x") by this measure. We did not test
speed and spikes separately.

*The gradient falls with both methods.* Our rule for convergence is that its squared norm, over the last tenth of a run, is under
10% of its peak in every seed. #require(gradient.cesp.high < 0.01)[With CESP it is always under 1%.] With GDA it is
#format-percent(gradient.gda.low) to #format-percent(gradient.gda.high), so the claim is #state-verdict("partly", "cesp-gan-gradient").
#require(gradient.gda.published > 0.1 and gradient.gda.low < gradient.gda.published and gradient.gda.published < gradient.gda.high)[That
  reflects our threshold and not a disagreement: the paper's own GDA curve gives about #format-percent(gradient.gda.published).]

*In our runs, $lambda_y$ is negative only by the released solver.* On our GDA networks the released power iteration gives a final
$lambda_y$ of #format-number(gda.max_eig_y_power), where the paper plots about
#format-number(y-curvature.headline.published).
#require(gda.max_eig_y_power < -10 and gda.max_eig_y > 0 and power.max_eig_y > 0)[On the same networks and batches, Lanczos
  gives +#format-number(gda.max_eig_y), and +#format-number(power.max_eig_y) for CESP.] #require(gda.residual_y_power < 0.01)[On GDA's networks the power iteration has
converged], but to the negative end of the spectrum. #require(y-curvature.gda.low > 0 and y-curvature.cesp.low > 0)[$lambda_y$ ends positive in
  every run], so the claim is #state-verdict("not replicated", "cesp-gan-y").

#let medians = data.tables.at("cesp-gan-saturation-table").rows.map(row => row.slice(1, 4).map(float))
#let ratios = medians.map(((gda, power, _)) => power / gda)
#let lanczos-count = medians.filter(((gda, _, lanczos)) => lanczos < gda).len()
#let overall-ratio = x-curvature.cesp.value / x-curvature.gda.value

*The curvature vanishes as the discriminator saturates.* At a balanced solution the discriminator can only guess: its
accuracy is 50% and $f = -log 4$. But the gradient and the Hessian also vanish when $D$ is 1 on real images and 0 on generated ones,
because $log(1 - D(G(z)))$ is then flat and $f = 0$.
#let means-are-saturated = (power, lanczos).all(run => run.accuracy > 0.995 and run.value > -0.05)
#require(means-are-saturated and gradient.cesp_accuracy.low > 0.99 and gradient.cesp_value.low > -0.1)[Every CESP run ends
  near that second state] (@cesp-gan-outcome). With power iteration the final accuracy is
#format-number(100 * power.accuracy, digits: 3)% and $f$ = #format-number(power.value), against
#format-number(100 * gda.accuracy, digits: 3)% and #format-number(gda.value) with GDA. We grouped the measurements into #ratios.len() ranges of $f$ (@cesp-gan-saturation).
#require(calc.min(..ratios) > overall-ratio)[At equal $f$, that variant's reduction is smaller or absent]: its median $-lambda_x$ is
#format-number(calc.min(..ratios)) to #format-number(calc.max(..ratios)) times GDA's, where its mean over a run is
#format-number(overall-ratio) times GDA's. The highest ratios are near $f = 0$, which GDA reaches mainly before its generator starts to learn.
#require(lanczos-count == ratios.len() - 1)[The Lanczos variant has less negative curvature than GDA in all but one of the ranges], so
saturation may not be the only cause there.
#require((power, lanczos).all(run => run.energy_distance > 3 * gda.energy_distance and run.diversity < gda.diversity))[CESP's
  samples are much worse than GDA's] (@cesp-gan-samples). The _energy distance_ between generated and real images, which is
near 0 for equal distributions, is #format-number(gda.energy_distance) with GDA, #format-number(power.energy_distance) with
power iteration, and #format-number(lanczos.energy_distance) with Lanczos. The paper shows no samples and makes no claim
about their quality, so we cannot tell whether its run ended the same way.

#let (baseline, ..screened) = {
  let rows = data.tables.at("cesp-gan-rho-table").rows.filter(row => row.at(2) != "0")
  rows.map(row => (factor: row.at(1), curvature: float(row.at(3)), distance: float(row.at(4)), gda-count: int(row.last())))
}
#let (rho-x3, rho-x10, rho-x30, rho-x100) = ("3", "10", "30", "100").map(factor => {
  screened.find(run => run.factor == factor)
})

*With a shorter curvature step, CESP resembles GDA on both measures.* We screened larger values of $rho$, which shorten that step, with
one run of 6,000 iterations each (@cesp-gan-rho). On the same seed, GDA then has $-lambda_x$ = #format-number(baseline.curvature)
and an energy distance of #format-number(baseline.distance). With three times the paper's $rho$ and power iteration, CESP has
#format-number(rho-x3.curvature) and #format-number(rho-x3.distance). With Lanczos and ten times $rho$ it has
#format-number(rho-x10.curvature) and #format-number(rho-x10.distance). With thirty times it has #format-number(rho-x30.curvature)
and #format-number(rho-x30.distance), and with a hundred, #format-number(rho-x100.curvature)
and #format-number(rho-x100.distance).
#require(screened.all(run => run.curvature >= baseline.curvature or run.distance > baseline.distance))[No value that we tried
  gives less negative curvature than GDA without worse samples.] These are single runs, and they differ from GDA by about as much
as its seeds do from each other.

#let (default-gda, default-power) = ("gda", "cesp-power").map(name => data.gan.at(name))
#let (text-gda, text-power) = ("text-gda", "text-power").map(name => data.gan.at(name))

*The effect depends on the settings* (@cesp-gan-sensitivity). At the released code's defaults, with half the learning rates and a fifth of the
curvature step, #require(default-power.min_eig_x < default-gda.min_eig_x / 2)[CESP with power iteration keeps most of GDA's
  negative curvature]: the final $lambda_x$ by Lanczos is #format-number(default-power.min_eig_x) against #format-number(default-gda.min_eig_x),
over #default-gda.seed_count seeds of 20,000 iterations.
#require(data.gan.cesp.min_eig_x > default-gda.min_eig_x / 2)[The Lanczos variant does reduce it], to
#format-number(data.gan.cesp.min_eig_x). Those records have no measure of the samples' quality.
#require(("gda", "cesp-power", "cesp").all(name => data.gan.at(name).max_eig_y > 0))[$lambda_y$ is positive at these settings too.]

Read literally, the paper's text gives both players Adagrad and the same settings.
#require(text-gda.seed_count == 1 and text-power.seed_count == 1)[In one run of each method] at those settings,
#require(text-power.min_eig_x <= text-gda.min_eig_x)[CESP does not reduce the negative curvature]: the final $lambda_x$ is
#format-number(text-power.min_eig_x) with power iteration and #format-number(text-gda.min_eig_x) with GDA.
#require(text-power.energy_distance <= text-gda.energy_distance)[Nor does it harm the samples]: the energy distance is
#format-number(text-power.energy_distance) with CESP and #format-number(text-gda.energy_distance) with GDA.
#require(text-gda.min_eig_x > 2 * power.min_eig_x and text-gda.energy_distance < gda.energy_distance)[That
  GDA run has better samples than the main baseline, and a $lambda_x$ near CESP's #format-number(power.min_eig_x) in the main runs.]
Its discriminator's accuracy is #format-percent(text-gda.accuracy).
#require(text-gda.accuracy < 0.99)[A GAN can therefore have weak negative curvature without a saturated discriminator.]

#image-figure("cesp-gan-curvature")[By the released power iteration, our eigenvalues resemble Fig. 5 of Adolphs et al.; CESP's
  gradient has a higher peak than there. The converged
  solver, Lanczos, finds more negative curvature in $x$, and a positive $lambda_y$ throughout.]
#image-figure("cesp-gan-outcome")[With CESP, $f$ goes to 0 and the discriminator's accuracy to 1, while the samples stay far
  from the data. With GDA they keep improving. Diversity is a pixel's standard deviation across samples, averaged over pixels.]
#image-figure("cesp-gan-saturation")[#require(array.zip(..medians).all(values => values == values.sorted()))[Negative curvature
    shrinks as $f$ nears 0, for GDA as for CESP.] Each point is one measurement of one run.]
#image-figure("cesp-gan-samples")[GDA learns digit-like images. With power iteration CESP's generator stalls on noisy, similar images, and with
  Lanczos it collapses to one image.]

#image-figure("cesp-gan-rho")[Averaged over iterations 4,500 to 6,000, #require(screened.all(run => (run.gda-count == gda.seed_count) == (run.factor == "1")))[only
    the paper's $rho$ gives less negative curvature than every GDA seed] (the band), and its samples are worse.]

#image-figure("cesp-gan-sensitivity")[With the paper's text read literally, and with the released code's defaults, CESP with power
  iteration stays close to GDA.]

#place.flush()

== A separate loss for the generator

#let (two-loss-gda, two-loss-cesp) = data.tables.at("cesp-two-loss-table").rows.map(row => {
  let names = ("seed-count", "curvature", "curvature-by-power", "published", "accuracy", "diversity", "distance")
  names.zip(row.slice(1).map(cell => if cell != "" { float(cell) })).to-dict()
})

The supplement's Fig. 7 repeats the experiment for 40,000 iterations, with the generator descending
$-log D(G(z))$. That loss does not become flat when the discriminator wins. The claim is that CESP decreases its negative
curvature, while with GDA $lambda_x$ keeps oscillating below zero. We use the settings of @gan-section, and
measure the second half of a run.

*Our baseline differs from the published one.* #require(two-loss-gda.seed-count == 1)[In our one run of GDA], the negative curvature
by power iteration is #format-number(two-loss-gda.curvature-by-power), #require(two-loss-gda.curvature-by-power < two-loss-gda.published / 10)[far
  under the plotted #format-number(two-loss-gda.published)]. By Lanczos it is #format-number(two-loss-gda.curvature). So Fig. 7
may have had other settings than those that reproduce Fig. 5.
#require(two-loss-cesp.seed-count == 0)[We have no complete run of CESP], and the claim is
#state-verdict("inconclusive", "cesp-gan-two-loss").
