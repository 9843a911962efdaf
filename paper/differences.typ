// Each repository is named by its owner on GitHub.
#table(
  columns: (auto, 1fr, 1fr),
  table.header[Where][The sources][Here],

  [Toys],
  [The talk labels $F_2$ as $F_3$, and its text of $F_3$ lacks the inner square that vijaykeswani's code has.],
  [The functions of that code. An unbounded ascent ends the run with that status.],

  [All GANs],
  [The talk's test has a minimum improvement $delta$ and a halting rule. The authors' code has neither, and skips
    some tests.],
  [The stated variants keep those three choices of the code. Batches are drawn with replacement, and all random
    numbers come from our own generator.],

  [Adam],
  [Keras adds $epsilon$ to the root of the second moment before the bias correction, which makes it act as a larger
    $epsilon$ early in a run.],
  [The same $epsilon$, added after the correction as in PyTorch.],

  [Optimistic Adam],
  [In vijaykeswani's code and in vsyrgkanis's, the previous direction starts at zero, so the first step is doubled,
    and it gets the current step's bias correction. As written, vsyrgkanis's code takes it from the moments of two
    steps before.],
  [The first step is a plain Adam step. Each later one subtracts the direction of the step before, as it was then
    computed.],

  [Mixture],
  [The modes' unequal weights are in the code, not the talk. The OMD baseline has a Wasserstein loss and clipped
    weights. Modes were counted by eye.],
  [As the code. The unrolled steps of an iteration share one batch. Modes are counted by a rule.],

  [MNIST],
  [The code shares one Adam object between the networks. The talk gives no run count. Collapse was judged by eye.],
  [One Adam for each network. We take 20 runs. Digits are counted by a classifier.],

  [CIFAR-10],
  [The batch is 64 in vijaykeswani's code and 128 in mangoubi's. Both share one Adam object between the networks.
    The step function in vijaykeswani's code skips every test, which makes it GDA; the plot stored there is older
    than that source. Scores use Keras's Inception weights.],
  [Batch 64, with the test of mangoubi's code, and one Adam for each network. Torchvision's Inception weights. Layers
    run in bfloat16 where the hardware has it, and strided convolutions are padded equally on both sides.],

  [CIFAR-10, OMD],
  [The networks and the loss are those of vsyrgkanis's code, which defaults to 5 critic steps and scores best with 1.
    The choice of Keswani et al. is unknown. That code's own curves reach 5 to 6, against their 1.96.],
  [One critic step. The generator is sampled with the statistics of each batch of 100, not with running averages.],
)
