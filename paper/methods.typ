#import "layout.typ": *

= Methods

== The problem and the baselines

Both algorithms seek $min_x max_y f(x, y)$, where $f$ need not be convex in $x$ or concave in $y$. In a generative
adversarial network (GAN), $x$ holds the weights of the generator $G$, $y$ those of the discriminator $D$, and
$f = EE log D("real") + EE log (1 - D(G(z)))$. A GAN _collapses_ when its generator covers only some of the data's
_modes_, or clusters.

The main baseline is gradient descent-ascent (GDA): one gradient step down in $x$, and $k$ steps up in $y$, with
$k = 1$ unless we say otherwise. Optimistic mirror descent (OMD) steps along $2 g_t - g_(t-1)$ in place of the gradient
$g_t$. The unrolled GAN differentiates the generator's loss through six steps of the discriminator.

== The accept/reject algorithm

The minimiser proposes a step, the maximiser responds, and an _acceptance test_ keeps the pair only if $f$ has fallen
(@algorithm-accept-reject). Proposals come from a distribution $Q$: a Gaussian on the small examples, and a stochastic gradient
step on GANs. If $abs(f) <= b$, the algorithm halts within the order of $b slash (delta omega)$ iterations in any
dimension. For a bounded and smooth $f$, Keswani et al. prove that it returns an _$(epsilon, delta, omega, Q)$-equilibrium_: $y$ has stopped ascending,
and a new proposal gains $delta$ with probability at most $omega$.

#algorithm[Accept/reject (Keswani et al., 2022).][
  *Input:* a start $(x, y)$, a proposal distribution $Q$, and tolerances $epsilon$, $delta$ and $omega$
  + $v <- infinity$
  + *repeat until* $1 slash omega$ proposals in a row have been rejected:
  + #h(1.5em) $x' <- x + Delta$, with $Delta tilde Q$
  + #h(1.5em) $y' <-$ gradient ascent on $f(x', dot)$ from $y$, until $norm(nabla_y f) < epsilon$ (on a GAN, for $k$ steps)
  + #h(1.5em) *if* $f(x', y') < v - delta$ *then* accept: $(x, y, v) <- (x', y', f(x', y'))$
  + *return* $(x, y)$
] <algorithm-accept-reject>

The authors' GAN code differs from this. It sets $delta = 0$, never halts, does not undo the optimiser's state, and skips
the test at intervals. Its test also changes from one experiment to the next (@tests). On the mixture of Gaussians it is
applied to the discriminator's cross-entropy, which is $-f$, so it keeps the steps that _raise_ $f$; the training log
stored with the code agrees on all 1,125 tested steps. We therefore run each experiment with the _released_ test, as the
code has it, and on the mixture and MNIST also with the _stated_ test. That has the comparison and the rollback of
@algorithm-accept-reject, and keeps the code's $delta = 0$, skipped tests and fixed length. The _annealed_ test is the
authors' second version for MNIST. A _variant_ is a method with all its settings.

#figure(
  table(
    columns: 5,
    align: left,
    table.header[Variant][Rejects when][Undoes][Compares with][Skips the test],
    [stated], [$f$ does not fall], [$x$ and $y$], [the last accepted value], [as the released variant does],
    [released, mixture], [*$f$ falls*], [*$x$ only*], [the last proposal's value], [every 4th iteration],
    [released, MNIST], [$f$ rises], [$x$ and $y$], [$f$ before the step, on a new batch], [every 5th],
    [released, CIFAR-10], [$f$ rises], [$x$ and $y$], [likewise], [every 2nd],
    [annealed, MNIST], [$f$ rises], [$x$ and $y$], [likewise], [at random, about 1 in 5],
  ),
  caption: [The acceptance test of the authors' code differs from the stated one, and on the mixture has the opposite sign.],
) <tests>

== Curvature exploitation (CESP)

A _local saddle_ is a point that is a local minimum in $x$ and a local maximum in $y$. There, the smallest eigenvalue
$lambda_x$ of $nabla^2_(x x) f$ is not negative, and the largest eigenvalue $lambda_y$ of $nabla^2_(y y) f$ is not
positive. GDA can converge to points that are not local saddles. Curvature exploitation for the saddle point problem
(CESP) adds a _curvature step_ $u$ along the eigenvector whenever either eigenvalue has the wrong sign (@algorithm-cesp), so that only local
saddles remain stationary. Assuming smoothness and non-degenerate Hessian blocks, Adolphs et al. prove that its stable
points are the local saddles. They do not claim that it always
converges.

#algorithm[CESP (Adolphs et al., 2019). We take $op("sgn")(0) = 1$.][
  *Input:* a start $(x, y)$, a step size $eta$, and bounds $rho_x$ and $rho_y$ on how fast the Hessian changes
  + *repeat:*
  + #h(1.5em) $(lambda_x, v_x) <-$ the smallest eigenvalue of $nabla^2_(x x) f$ and its unit eigenvector
  + #h(1.5em) $(lambda_y, v_y) <-$ the largest eigenvalue of $nabla^2_(y y) f$ and its unit eigenvector
  + #h(1.5em) $u_x <- min(lambda_x, 0) slash (2 rho_x) dot op("sgn")(v_x^top nabla_x f) thin v_x$
  + #h(1.5em) $u_y <- max(lambda_y, 0) slash (2 rho_y) dot op("sgn")(v_y^top nabla_y f) thin v_y$
  + #h(1.5em) $(x, y) <- (x + u_x - eta A nabla_x f, med y + u_y + eta B nabla_y f)$, where $A$ and $B$ are the identity or
    the scaling of Adagrad, an optimiser with one step size for each weight
] <algorithm-cesp>

On a network the eigenvalues must be estimated from Hessian-vector products. The paper uses _power iteration_ on
$I - beta H$, where $H = nabla^2_(x x) f$ and $beta$ is small enough to make that matrix positive
semidefinite. The released code takes 9 steps on $3 I - H$, with $H$ the Hessian of each player's own loss. That tends to the eigenvalue farthest from 3, which is at the
wrong end of the spectrum once the largest eigenvalue of $H$ passes about 6. We measure every run both with that
iteration and with the _Lanczos_ method, run to convergence (the _converged solver_). A Lanczos estimate lies inside the spectrum, so the true
$lambda_y$ is at least as large, and the true $lambda_x$ at least as small.

== How claims are decided

We wrote both methods and all baselines anew in PyTorch, and took only settings from the authors' code. Each run of a
variant with one random seed is stored as a _record_, and code computes every verdict from those records by a rule
(@rules). A claim is _replicated_ if its direction holds and the published value is compatible with ours, _partly_
replicated if only the direction holds, and _not replicated_ if neither does. It is _inconclusive_ if the runs cannot
tell. Tests are at the 5% level, and brackets hold 95% intervals. Where the authors judged samples by eye, the threshold
is ours, so we also show the result at other thresholds. @post-hoc lists the analyses that we chose after seeing data.
