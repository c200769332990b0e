// Senders down and receivers across. A cell shows its worst pair, and opens from leaves down to pairs.
const MAX_BANDS = 32;

// Split endpoints into bands: runs of leaves, single leaves or, within one leaf, runs of endpoints.
function bandsOf(members) {
  const byLeaf = groupBy(members, (e) => endpoints.leaf[e]);
  const units = byLeaf.size > 1 ? [...byLeaf] : members.map((e) => [e, [e]]);
  const step = Math.ceil(units.length / MAX_BANDS);
  return range(Math.ceil(units.length / step)).map((i) => {
    const run = units.slice(i * step, (i + 1) * step);
    const [first, last] = [nameOf(run[0][0]), nameOf(run.at(-1)[0])];
    return { label: run.length > 1 ? `${first} – ${last}` : first, members: run.flatMap(([, each]) => each) };
  });
}

function bandNumbers(bands) {
  const numbers = new Int32Array(nEndpoints).fill(-1);
  bands.forEach((band, i) => band.members.forEach((endpoint) => (numbers[endpoint] = i)));
  return numbers;
}

// Pairs come worst first, so a cell's first pair is the one that it shows.
function matrixCells(rows, columns) {
  const [rowOf, columnOf] = [bandNumbers(rows), bandNumbers(columns)];
  const cells = new Map();
  for (let pair = 0; pair < pairs.src.length; pair++) {
    const [row, column] = [rowOf[pairs.src[pair]], columnOf[pairs.dst[pair]]];
    if (row < 0 || column < 0) continue;
    const key = row * MAX_BANDS + column;
    if (!cells.has(key)) cells.set(key, { row, column, worst: pair, count: 0 });
    cells.get(key).count++;
  }
  return [...cells.values()];
}

function cellTarget({ worst, count }, from, to, open) {
  const ends = [pairs.src[worst], pairs.dst[worst]];
  const pair = ends.map(nameOf).join(" → ");
  const text = `${pair}\n${describe(pairs, worst)}`;
  if (from.members.length === 1 && to.members.length === 1) {
    return { describe: () => text, choose: () => visit(placeOfEndpoints(pair, ends)) };
  }
  const label = `${from.label} → ${to.label}`;
  return {
    describe: () => `${label}: ${count} measured. The worst is\n${text}`,
    choose: () => open({ label, from: from.members, to: to.members }),
  };
}

// `trail` is the levels opened so far.
function drawMatrix(parent, width, trail = null) {
  const everything = range(nEndpoints).sort((a, b) => endpoints.leaf[a] - endpoints.leaf[b]);
  trail ??= [{ label: "All", from: everything, to: everything }];
  const back = (level, i) =>
    html("button", { disabled: i === trail.length - 1, onclick: () => drawMatrix(parent, width, trail.slice(0, i + 1)) }, level.label);
  const omitted = pairs.omitted ? ` The best ${pairs.omitted} pairs are left out.` : "";
  const hint = `Senders down, receivers across. A cell shows its worst pair; click to open it.${omitted}`;
  parent.replaceChildren(html("p", { className: "quiet" }, hint), html("div", { className: "bar" }, ...trail.map(back)));
  tip.hidden = true;

  const [rows, columns] = [bandsOf(trail.at(-1).from), bandsOf(trail.at(-1).to)];
  const plot = new Plot(parent, width, "Bandwidth between senders and receivers");
  const longest = (bands) => Math.min(150, CHARACTER_WIDTH * Math.max(...bands.map((band) => band.label.length)) + 1);
  const [left, top] = [longest(rows) + 10, longest(columns) * 0.87 + 14];
  const w = Math.min((width - left - 50) / columns.length, 110);
  const h = Math.min(Math.max(320 / rows.length, 12), 80);
  const boxAt = (row, column) => ({ x: left + column * w, y: top + row * h, w: w - 1, h: h - 1 });
  const cells = matrixCells(rows, columns);
  rows.forEach((band, row) => {
    plot.text(left - 6, top + (row + 0.5) * h + 3, shorten(band.label, 150), "end");
    columns.forEach((_, column) => plot.cell(boxAt(row, column), "empty"));
  });
  columns.forEach((band, column) => {
    const [x, y] = [left + (column + 0.5) * w, top - 6];
    plot.text(x, y, shorten(band.label, 150)).setAttribute("transform", `rotate(-60 ${x} ${y})`);
  });
  const open = (level) => drawMatrix(parent, width, [...trail, level]);
  for (const cell of cells) {
    const [box, tone] = [boxAt(cell.row, cell.column), toneOf(pairs, cell.worst)];
    plot.cell(box, tone, cellTarget(cell, rows[cell.row], columns[cell.column], open));
    const [x, y] = centre(box);
    if (w >= 44 && h >= 16) plot.text(x, y + 4, figure(pairs.measured[cell.worst]), `middle ${inkOn(tone)}`);
  }
  plot.finish(top + rows.length * h);
}
