#import "layout.typ": *

#counter(heading).update(0)
#set heading(numbering: "A.1", supplement: [Appendix])

= The claims and their rules <rules>

Proportions have Wilson's intervals. Where a paper gives no run count we take 20. A run that diverged counts as a
failure, or as an Inception score of 1. Shortened runs decide nothing, except that a CIFAR-10 run counts for the
iterations that it reached, if it scored at least 5,000 images. A figure's footer says "reduced" if its runs are shorter
or fewer than planned. A solver's _residual_ bounds the distance from its estimate to an eigenvalue. With fewer seeds than a rule names the verdict is
inconclusive, unless the rule is about every seed and one seed refutes it.

#table(
  columns: (auto, 1fr, 1.4fr, auto),
  table.header[Claim][The paper says][We measured][Verdict],
  ..data.claims.values().map(claim => (claim.id, claim.paper, claim.ours, format-verdict(claim.verdict))).flatten(),
)

#table(columns: (1fr, 4fr), table.header[Claims][Rule], ..data.rules.pairs().flatten())

= Analyses chosen after seeing data <post-hoc>

The other rules and thresholds were fixed before the runs that they judge, some of them after short trial runs on other
seeds. `figures/ledger.md` gives a verdict both ways where a change of rule alters it.

#include "post-hoc.typ"

= Differences between the sources and our implementation <differences>

Beside the acceptance tests of @tests, these are all that we know of. Each repository is named by its owner.

#include "differences.typ"
#include "differences-cesp.typ"

= Cost, and how to check this report <cost>

Every measured number here is computed from the records in `figures/records`, and the report does not compile if they
contradict one of its conclusions. `make verify` audits all records and replays some of each variant. `make paper` rebuilds
the report without training. `minmax figures --scale full --only NOTEBOOK --out DIRECTORY` trains again what a figure
shows; each figure's footer names its notebook. The runs used #data.machines.join("; ").

#figure(show-table(data.cost), caption: [Time. An estimate stands in for each variant that has no complete run on a CPU.])

These experiments have fewer complete runs than their full scale:

#for (experiment, gap) in data.missing_runs [- #experiment: #gap
]
