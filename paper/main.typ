#import "layout.typ": *

#let title = "[Re] Two algorithms for min-max optimisation: accept/reject and curvature exploitation"
#show: report.with(title)

#align(center)[
  #set par(justify: false)
  #text(15pt, weight: "bold", title.split(": ").join([:] + linebreak()))

  The minmax contributors · minmax #data.version
]

#let (mixture, mnist) = ("mixture-released", "mnist-released").map(get-estimates)

// The results sections check each statement of the abstract, the discussion and the conclusion.
#pad(x: 1cm, y: 0.8em)[
  *Abstract.* Gradient descent-ascent (GDA), the usual way to train adversarial models, can cycle, diverge or stop at a
  point that is not a solution. We reimplement two remedies and test #data.claims.len() claims made for them: the
  accept/reject algorithm of Keswani et al. (2022), and curvature exploitation (CESP) of Adolphs et al. (2019). Both solve
  their papers' two-dimensional examples. On neural networks the evidence is weaker. On two MNIST digits, accept/reject keeps
  both in #format-percent(mnist.headline.value) of runs and GDA in #format-percent(mnist.baseline.value), but rejecting steps at
  random recovers most of that gain, and tuning GDA's learning rates recovers all of it. On a mixture of Gaussians, its rate
  of learning every mode exceeds the best baseline's by #format-lead(mixture.lead) percentage points (95% interval), against
  a published #format-points(mixture.lead.published). The lead depends on how modes are counted, and needs the reversed
  acceptance test of the authors' code: with the test as stated, no run learns every mode. On a generative adversarial
  network, at the settings that best reproduce the published baseline, CESP reduces the negative curvature as published.
  But the discriminator becomes almost perfect, and the samples stay much worse than GDA's; one run at another reading of the
  settings shows neither effect. In our runs, the
  discriminator's largest Hessian eigenvalue is negative, as reported, only by our reimplementation of the authors' solver, which
  returns the wrong end of the spectrum. Of the claims: #data.verdict_counts.
]

= Introduction

Generative adversarial networks and robust learning are min-max problems: one player minimises a function that another
maximises. When the function is not convex-concave, simply letting each player follow its gradient has no guarantee. It can
circle for ever, and it can settle where one player could still improve.

We replicate two answers. In _A Convergent and Dimension-Independent Min-Max Optimization Algorithm_, Keswani, Mangoubi,
Sachdeva and Vishnoi accept a step of the minimiser only if it still helps after the maximiser has responded. They prove
convergence to a new kind of equilibrium at a cost that does not depend on the dimension, and report less mode collapse in
generative adversarial networks. In _Local Saddle Point Optimization: A Curvature Exploitation Approach_, Adolphs,
Daneshmand, Lucchi and Hofmann show that gradient steps can converge to points that are not solutions, and add a step along
the Hessian's extreme eigenvector to leave them.

We ask whether each experiment's result holds over many random seeds, and whether the proposed mechanism is what produces
it. @summary shows the answer to the first question for every claim. We read the paper and the supplement of Adolphs et al.
*The full text of Keswani et al. was not available to us*, so their claims and settings come from their conference talk and
their released code. "The paper" in @accept-reject-results means those sources.

#include "methods.typ"

#image-figure("summary")[The claims about small functions mostly replicate, and few of those about networks do in full; several
  are undecided. Each row gives a claim's main number; @rules has the full claims and rules. CESP's published
  100% values restate the paper's experiments and lemmas as rates. Its gain is its reduction of negative curvature, by
  power iteration; our eigenvalue in $y$ is by Lanczos. No run of the robust classifier has the published sign. The
  gradient's verdict reflects our limit of 0.1, which the published value also exceeds.]

#include "accept-reject.typ"
#include "cesp.typ"

= Discussion

*Controls change the reading of the accept/reject results.* The algorithm differs from GDA in two ways: it can take more ascent
steps, and it rejects some descent steps. On the small functions, more ascent is enough. On MNIST, rejecting at random
recovers most of the effect, and so does another learning rate. On the mixture, the stated sign lowers the success rate,
and the lead of the code's reversed test over no test is borderline. None of this bears on the theorem, which promises that
the algorithm halts at an equilibrium, not that it avoids collapse.

*Small curvature is not evidence of a solution.* A GAN's min-max objective is flat wherever the discriminator has won, so
$lambda_x$ can approach zero while the generator fails. Anyone who uses CESP on a GAN should track
$f$, the discriminator's accuracy and the samples beside the eigenvalues. Adolphs et al. note themselves that a zero
eigenvalue violates the conditions of their analysis.

*An eigenvalue solver needs its own check.* A shifted power iteration is right only while the shift is large enough for the
spectrum; otherwise it converges cleanly to a wrong answer. The paper states that condition; the released code's
fixed shift does not meet it. Nine iterations can also be too few to converge, which a large residual reveals. Lanczos needs no shift, and is the default in our library.

= Limitations

- We checked no proof. We did not run the released code: statements about it come from its files and their stored outputs.
- The full text of Keswani et al. may qualify or add to the claims of their talk.
- The CESP code is older than its paper, whose own runs may have used other code. Its settings for Fig. 5 can be read in
  more than one way, and those of the robust classifier are ours.
- Some runs are missing. CIFAR-10 has only short runs, and Fig. 7 has only its baseline.
  @cost lists them. No result comes from a GPU.
- The thresholds for modes and digits are ours, and some analyses were chosen after seeing data (@post-hoc).
- A claim that fails at these settings may hold at others. @differences lists how our implementation differs from the sources.

= Conclusion

Both algorithms reach the expected solutions of their papers' two-dimensional examples. On the mixture and on two MNIST
digits, tuned GDA matches or exceeds accept/reject. On a GAN, CESP reduces the negative curvature as published, but with a saturated
discriminator and much worse samples. That depends on the settings. With the released solver, the reduction is small at the code's
defaults (#data.gan.gda.seed_count seeds), and one run at the text's literal settings has neither the reduction nor worse samples. The code, the records of all runs, and notebooks that rebuild
each figure accompany this report.

#block(breakable: false, above: 1.5em)[
  #heading(numbering: none)[Sources]

  #set text(9.5pt)
  #set par(justify: false)
  - V. Keswani, O. Mangoubi, S. Sachdeva and N. Vishnoi. _A Convergent and Dimension-Independent Min-Max Optimization
    Algorithm._ ICML 2022, arXiv:2006.12376. We used the authors' talk.
  - L. Adolphs, H. Daneshmand, A. Lucchi and T. Hofmann. _Local Saddle Point Optimization: A Curvature Exploitation
    Approach._ AISTATS 2019, PMLR 89, arXiv:1805.05751. We used the paper, its supplement and its poster, and slides about it
    by Paul Vicol, who is not an author.
  - Code on GitHub, from which we took settings only. For accept/reject: vijaykeswani/Min-Max-Optimization-Algorithm (commit
    190cf54588) and mangoubi/Min-max-optimization-algorithm-for-training-GANs (8e8c3df653). For CESP: leox1v/CESP
    (3c86d8799e). For OMD: vsyrgkanis/optimistic_GAN_training (395ba781d6).
  - Data: MNIST is by Y. LeCun, C. Cortes and C. Burges; CIFAR-10 by A. Krizhevsky, V. Nair and G. Hinton; and Breast Cancer
    Wisconsin (Diagnostic) by W. H. Wolberg, W. N. Street and O. L. Mangasarian.
]

#pagebreak(weak: true)
#include "appendices.typ"
