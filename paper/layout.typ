// The report's style, and the functions that render `data`. minmax/report/paper.py supplies that as JSON,
// so no measured number is typed in these files. A statement that depends on results is wrapped in `require`.

#let data = json(bytes(sys.inputs.data))

#let report(title, body) = {
  set document(title: title, author: "The minmax contributors", date: none)
  set page("a4", margin: (x: 2.2cm, top: 2cm, bottom: 2.2cm), numbering: "1")
  set text(font: "Libertinus Serif", size: 10.5pt, lang: "en", region: "gb")
  set par(justify: true, leading: 0.6em, spacing: 0.95em)
  set heading(numbering: "1.1")
  show heading.where(level: 1): set text(13pt)
  show heading.where(level: 2): set text(11pt)
  set table(
    inset: (x: 4pt, y: 2.8pt),
    stroke: (_, y) => (top: if y < 2 { 0.6pt } else { 0.3pt + luma(210) }, bottom: 0.6pt),
  )
  set table.cell(breakable: false)
  show table: set text(8.5pt)
  show table: set par(justify: false, leading: 0.45em)
  show table.cell.where(y: 0): strong
  show figure: set block(spacing: 1.5em)
  show figure.where(kind: table).or(figure.where(kind: "algorithm")): set figure.caption(position: top)
  show figure.caption: caption => align(left, text(9pt, caption))
  // The claims' text is plain, for terminals. Typeset its symbols.
  show "λx": $lambda_x$
  show "λy": $lambda_y$
  show "∇²xx f": $nabla^2_(x x) f$
  show "∇²yy f": $nabla^2_(y y) f$
  show "'": "’"
  show "‖∇y f‖": $norm(nabla_y f)$
  show "‖∇f‖²": $norm(nabla f)^2$
  body
}

#let algorithm(caption, body) = figure(
  block(width: 100%, inset: (y: 6pt), stroke: (y: 0.6pt), align(left, body)),
  kind: "algorithm",
  supplement: [Algorithm],
  caption: caption,
)

// Statements

#let get-text(body) = if body.has("children") {
  body.children.map(get-text).join()
} else { body.at("text", default: " ") }

#let require(holds, statement) = {
  if not holds { panic("This statement no longer follows from the records: " + get-text(statement)) }
  statement
}

#let verdict-colors = ("replicated": rgb("#00704f"), "partly": rgb("#8a6000"), "not replicated": rgb("#b43c00"))
#let format-verdict(verdict) = text(fill: verdict-colors.at(verdict, default: luma(90)), weight: "bold", verdict)

// The verdict that the surrounding text assumes for each of `claim-ids`.
#let state-verdict(expected, ..claim-ids) = {
  for id in claim-ids.pos() { let _ = require(data.claims.at(id).verdict == expected, [#id is #expected]) }
  format-verdict(expected) + if expected == "partly" [ replicated]
}

// Numbers. An estimate has a `value`, and may have `low`, `high` and `published`.

#let get-estimates(claim-id) = data.claims.at(claim-id).estimates
#let get-comparison(experiment, variant, baseline, metric: "success") = {
  data.comparisons.at((experiment, variant, baseline, metric).join(" "))
}
#let is-significant(comparison) = comparison.corrected_p_value < 0.05

#let format-number(value, digits: 2) = {
  if value == 0 { return "0" }
  let decimal-count = calc.max(digits - 1 - calc.floor(calc.log(calc.abs(value))), 0)
  str(calc.round(value, digits: decimal-count))
}
#let format-count(value) = str(int(calc.round(value))).rev().clusters().chunks(3).map(array.join).join(",").rev()
#let format-percent(value) = str(calc.round(100 * value)) + "%"
// Points that would round to 0 get a decimal, which shows their side of zero.
#let format-points(value) = {
  if value > 0 { "+" }
  str(calc.round(100 * value, digits: if calc.abs(value) < 0.005 { 1 } else { 0 }))
}
#let format-interval(estimate, format) = if estimate.low != none {
  "\u{a0}[" + format(estimate.low) + ",\u{a0}" + format(estimate.high) + "]"
}
#let format-rate(estimate) = {
  format-percent(estimate.value) + format-interval(estimate, value => str(calc.round(100 * value)))
}
#let format-lead(estimate) = format-points(estimate.value) + format-interval(estimate, format-points)
#let format-mean(estimate, digits: 2) = {
  format-number(estimate.value, digits: digits) + format-interval(estimate, format-number.with(digits: digits))
}
#let format-p(value) = if value < 0.001 [$p < 0.001$] else [$p = #format-number(value)$]

// Figures and tables

#let require-file(exists, name) = assert(
  exists,
  message: name + " is missing. Write it from the records with: make redraw",
)

#let show-table(source) = table(
  columns: source.header.len(),
  align: (x, _) => if x < source.label_count { left } else { right },
  table.header(..source.header),
  ..source.rows.flatten(),
)

// Each has its file's stem as its label.
#let table-figure(stem, caption) = {
  require-file(stem in data.tables, stem + ".csv")
  [#figure(show-table(data.tables.at(stem)), caption: [#caption #data.tables.at(stem).note]) #label(stem)]
}

// At its own size, so that its text stays at 7 pt or more.
#let image-figure(stem, caption) = {
  require-file(stem in data.figures, stem + ".pdf")
  [#figure(image(stem + ".pdf"), caption: caption, placement: auto) #label(stem)]
}
