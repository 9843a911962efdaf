#table(
  columns: (auto, 1fr, 1fr),
  table.header[Where][Adolphs et al., and leox1v's code][Here],

  [CESP toy],
  [$1 slash (2 rho)$ is 1 in the code, while 0.01 fits the poster's path. No step size is given for Adagrad.],
  [$1 slash (2 rho) = 0.01$. Adagrad's step size is 0.5, which gives steps near the plain ones.],

  [Noise], [Fig. 1b gives no length.], [10,000 steps.],

  [Lemma 9],
  [It holds for a "sufficiently small" neighbourhood. There is no experiment.],
  [A square whose half-width is a quarter of the curvature step at $z_0$.],

  [Robust classifier],
  [No settings or eigenvalue solver are given, and the code lacks the experiment.],
  [Standardised features, 8 hidden units, a penalty equal to the number of examples, step sizes 0.5 and 0.0004,
    $rho = 10$, and 8 Lanczos iterations a step.],

  [GAN settings],
  [The text says Adagrad, with $eta = 0.01$ and $1 slash (2 rho) = 0.05$. The code has half that $eta$ and a fifth of that
    curvature step, multiplies both by 10 for $G$, and uses Adagrad only for $G$.],
  [The paper's two values in the code's scheme. The literal text and the code's defaults are further variants.],

  [GAN step],
  [Eq. 22 takes the curvature and the gradient at one point. The code takes the gradient after the curvature step, and
    has $op("sgn")(0) = 0$. Eq. 32 names the discriminator's weights $x$.],
  [Eq. 22, with $op("sgn")(0) = 1$. $x$ is the generator, which minimises.],

  [GAN curvature],
  [Measured by power iteration.],
  [Measured by both solvers, on one batch every 250 iterations.],
)
