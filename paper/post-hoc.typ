#table(
  columns: (1fr, 1fr),
  table.header[Analysis][Chosen after seeing],

  [Testing a claimed lead as a difference, and counting the thresholds at which a verdict holds],
  [60 seeds of the mixture and 20 of MNIST. Seeds 60 to 199 of the mixture were then fixed in advance],

  [The claim about the annealed test], [Its 20 runs],
  [The control with six ascent steps on the three functions], [The other methods' runs, and a trial of the control],
  [Holm's correction, and the two families of comparisons that it covers], [All runs of the ablation and the search],
  [The ablation's test on two batches], [The result of the test on one batch],
  [Rings at three data scales], [A trial in which the recommended setting lost on a larger ring],
  [Our reading of the settings of Fig. 5], [One trial run of GDA for each of three readings],

  [The rules for Fig. 5, and judging CESP with power iteration in place of our Lanczos variant],
  [Three seeds at the released code's defaults, and one trial seed at the paper's settings],

  [The discriminator's accuracy, the samples' diversity, the energy distance, and the multiples of $rho$],
  [The same runs, in which CESP's samples were poor],

  [Comparing the negative curvature within ranges of $f$], [All runs of GDA and of power iteration in Fig. 5],
)
