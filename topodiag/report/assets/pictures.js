// The pictures: the fabric, the heat map, the matrix of pairs, and the charts.

// The fabric in tiers: spines on top, and each leaf over its endpoints. Many leaves wrap into rows.
const GUTTER = 58;
const MAX_LINES = 1200;
const MAX_ALARM_LINES = 8;
const MAX_SWITCHES_IN_ROW = 128;

const tierOf = (vertex) => (isSwitch(vertex) ? switches.tier[vertex - nEndpoints] : 0);
const bundleKey = (cable) => [cables.a[cable], cables.b[cable]].sort().join();

class FabricPicture {
  constructor(parent, width) {
    this.plot = new Plot(parent, width, "The fabric, in tiers");
    this.inner = width - GUTTER;
    this.boxes = new Map(); // by vertex
    this.tiles = new Map(); // by leaf: the switch with its endpoints
    this.rows = []; // of switches' vertices, from the top
    const trunks = range(cables.a.length).filter((c) => isSwitch(cables.a[c]) && isSwitch(cables.b[c]));
    this.bundles = [...groupBy(trunks, bundleKey).values()];
    this.uplinks = groupBy(trunks, (c) => (tierOf(cables.a[c]) <= tierOf(cables.b[c]) ? cables.a[c] : cables.b[c]));
    this.blamed = new Map(findings.filter((f) => f.part === "switch").map((f) => [f.switch, f.severity]));
    const count = endpointsOfLeaf.size;
    this.leavesInRow = count <= 32 ? count : 16 * Math.ceil(Math.sqrt(6 * count) / 16);
    this.dense = count > this.leavesInRow || this.bundles.length > MAX_LINES;
    const bottom = this.drawLeaves(this.drawUpperTiers(4));
    if (this.dense) this.drawBuses();
    this.drawBundles();
    this.plot.finish(bottom + (findings.length ? 36 : 4));
    pinFindings(this.plot, (place) => this.boxesOf(place));
  }

  drawUpperTiers(y) {
    // A switch with hosts is drawn over them, whatever its tier.
    const withHosts = new Set(range(cables.a.length).flatMap((c) => (isSwitch(cables.a[c]) && isSwitch(cables.b[c]) ? [] : [cables.a[c], cables.b[c]])));
    const upper = [...vertexOfSwitch.values()].filter((vertex) => !withHosts.has(vertex));
    // Switches that reach no endpoint have tier -1, and are drawn above the rest.
    const tiers = [...groupBy(upper, (vertex) => (tierOf(vertex) < 0 ? Infinity : tierOf(vertex)))].sort(([a], [b]) => b - a);
    for (const [tier, members] of tiers) {
      this.plot.text(0, y + 14, { 1: "no hosts", 2: "spines", 3: "cores", Infinity: "unjoined" }[tier] ?? `tier ${tier}`);
      const inRow = Math.min(members.length, MAX_SWITCHES_IN_ROW);
      const pitch = this.inner / inRow;
      const [w, h] = [Math.min(pitch * 0.86, 110), members.length > inRow ? 5 : 20];
      const step = h + (members.some((vertex) => this.uplinks.has(vertex)) ? 8 : 2);
      for (let first = 0; first < members.length; first += inRow, y += step) {
        const row = members.slice(first, first + inRow);
        row.forEach((vertex, i) => this.drawSwitch(vertex, { x: GUTTER + (i + 0.5) * pitch - w / 2, y, w, h }));
        this.rows.push(row);
      }
      y += this.dense ? 14 : 76;
    }
    return y;
  }

  drawSwitch(vertex, box) {
    const assumed = vertex < 0 || switches.assumed[vertex - nEndpoints];
    const name = nameOf(vertex) + (vertex >= 0 && assumed ? " (wiring not described)" : "");
    const verified = data.inspection || switches.verified[vertex - nEndpoints];
    const healthy = !verified ? "untested" : box.w < 36 ? "small-switch" : "switch";
    const tone = assumed ? "assumed" : ({ fail: "weaker", warn: "suspect", waived: "uncompared" }[this.blamed.get(vertex)] ?? healthy);
    const target = { describe: () => name + (verified || assumed ? "" : ": not verified"), choose: () => visit(placeOfSwitch(vertex)) };
    this.boxes.set(vertex, box);
    this.plot.cell(box, tone, target);
    const [x, y] = centre(box);
    if (box.w >= 36 && box.h >= 16) this.plot.text(x, y + 4, shorten(name, box.w - 6), `middle ${inkOn(tone)}`);
  }

  // Choose the largest cells that fit. Where there is room, they are wide enough for a name.
  cellGrid(tileWidth, height) {
    const most = [...endpointsOfLeaf.values()].reduce((n, members) => Math.max(n, members.length), 1);
    const across = Math.floor(tileWidth / 140);
    if (across && most <= 10 * across) {
      const columns = Math.ceil(most / 10);
      return { columns, w: tileWidth / columns, h: 25, gap: 3, lines: Math.ceil(most / columns), named: true };
    }
    let columns = Math.ceil(tileWidth / 30);
    while (columns < most && Math.ceil(most / columns) * (tileWidth / columns) > height) columns++;
    const size = tileWidth / columns;
    return { columns, w: size, h: size, gap: size > 8 ? 1.5 : size > 4 ? 0.6 : 0, lines: Math.ceil(most / columns) };
  }

  drawLeaves(y) {
    const leaves = [...endpointsOfLeaf.keys()];
    const nRows = Math.ceil(leaves.length / this.leavesInRow);
    const pitch = this.inner / this.leavesInRow;
    const w = Math.min(pitch * 0.86, leaves.length > 1 ? 300 : 600);
    const grid = this.cellGrid(w, nRows > 1 ? Math.max(12, 280 / nRows) : 170);
    const h = w >= 36 ? 20 : nRows > 1 ? 4 : 10;
    this.plot.text(0, y + Math.min(h, 14), "leaves");
    this.plot.text(0, y + h + 18, "endpoints");
    for (let first = 0; first < leaves.length; first += this.leavesInRow) {
      const row = leaves.slice(first, first + this.leavesInRow);
      row.forEach((leaf, i) => this.drawTile(leaf, { x: GUTTER + (i + 0.5) * pitch - w / 2, y, w, h }, grid));
      this.rows.push(row);
      y += h + grid.lines * grid.h + 16;
    }
    return y - 12;
  }

  drawTile(leaf, cap, grid) {
    this.drawSwitch(leaf, cap);
    const members = endpointsOfLeaf.get(leaf);
    const top = cap.y + cap.h + Math.max(1, 2 * grid.gap);
    const stretch = grid.gap / grid.columns;
    members.forEach((endpoint, i) => {
      const x = cap.x + (i % grid.columns) * (grid.w + stretch);
      const box = { x, y: top + Math.floor(i / grid.columns) * grid.h, w: grid.w + stretch - grid.gap, h: grid.h - grid.gap };
      const tone = toneOf(endpoints, endpoint);
      this.boxes.set(endpoint, box);
      this.plot.cell(box, tone, endpointTarget(endpoint));
      if (!grid.named && tone === "dead") this.plot.cross(box);
      if (!grid.named) return;
      this.plot.text(x + 6, box.y + 15, shorten(nameOf(endpoint), box.w - 46), inkOn(tone));
      this.plot.text(x + box.w - 6, box.y + 15, endpointText(endpoint), `end ${inkOn(tone)}`);
    });
    this.tiles.set(leaf, hull([cap, this.boxes.get(members.at(-1))]));
  }

  // Too many cables to draw: each switch gets one stub, in the colour of its worst uplink.
  drawBuses() {
    const joined = this.rows.filter((row) => row.some((vertex) => this.uplinks.has(vertex)));
    if (!joined.length) return;
    const top = this.boxes.get(this.rows[0][0]);
    const right = this.plot.width + 2;
    this.plot.line("bus", [GUTTER, centre(top)[1]], [right, centre(top)[1]], [right, this.boxes.get(joined.at(-1)[0]).y - 6]);
    for (const row of joined) {
      const y = this.boxes.get(row[0]).y - 6;
      this.plot.line("bus", [centre(this.boxes.get(row[0]))[0], y], [right, y]);
      for (const vertex of row.filter((v) => this.uplinks.has(v))) {
        const [x] = centre(this.boxes.get(vertex));
        this.plot.line(worstTone(cables, this.uplinks.get(vertex)), [x, y], [x, y + 6]);
      }
    }
  }

  drawBundles() {
    const toned = this.bundles.map((bundle) => [bundle[0], worstTone(cables, bundle)]);
    const alarming = toned.filter(([, tone]) => isAlarming(tone));
    const drawn = !this.dense ? toned : alarming.length <= MAX_ALARM_LINES ? alarming : [];
    for (const [cable, tone] of drawn) {
      const ends = this.lineOf(cable);
      if (ends) this.plot.line(tone + (drawn.length > 64 && !isAlarming(tone) ? " thin" : ""), ...ends);
    }
    this.lined = new Set(drawn.map(([cable]) => bundleKey(cable)));
  }

  // The upper and the lower end of the line for a cable between switches.
  lineOf(cable) {
    const ends = [cables.a[cable], cables.b[cable]].map((vertex) => this.boxes.get(vertex));
    if (!ends.every(Boolean)) return null;
    const [upper, lower] = ends.sort((a, b) => a.y - b.y);
    return [[centre(upper)[0], upper.y + upper.h], [centre(lower)[0], lower.y]];
  }

  boxesOf(place) {
    // A cable is ringed on its line, off the middle, where many cross. Its switches are not at fault.
    if (place.part === "cable" && place.cables.length && place.cables.every((c) => this.lined.has(bundleKey(c)))) {
      const along = ([from, to], axis) => from[axis] + 0.62 * (to[axis] - from[axis]);
      const lines = place.cables.map((cable) => this.lineOf(cable)).filter(Boolean);
      return lines.map((line) => ({ x: along(line, 0), y: along(line, 1), w: 0, h: 0 }));
    }
    const whole = (vertex) => (place.part === "uplinks" ? null : this.tiles.get(vertex)) ?? this.boxes.get(vertex);
    if (place.switches.length) return place.switches.map(whole).filter(Boolean);
    if (place.endpoints.length > MAX_RINGS) {
      return [...new Set(place.endpoints.map((e) => endpoints.leaf[e]))].map(whole).filter(Boolean);
    }
    const vertices = place.endpoints.length ? place.endpoints : place.cables.flatMap((c) => [cables.a[c], cables.b[c]]);
    return vertices.map((vertex) => this.boxes.get(vertex)).filter(Boolean);
  }
}

// Nodes across and rails down, wrapped into blocks: a slow node is a column, and a slow rail a row.
function drawHeatmap(parent, width) {
  const plot = new Plot(parent, width, "Each endpoint, by node and rail");
  const shownNodes = [...endpointsOfNode.keys()];
  const left = 76;
  const inBlock = shownNodes.length <= 96 ? shownNodes.length : shownNodes.length <= 512 ? 128 : 256;
  const w = Math.min((width - left) / inBlock, 200);
  const h = Math.min(Math.max(w, inBlock > 128 ? 4 : 12), 24);
  const gap = w > 8 ? 1.5 : 0.5;
  const longest = shownNodes.reduce((most, node) => Math.max(most, nodes.name[node].length), 0);
  const labelWidth = Math.min(longest * CHARACTER_WIDTH + 10, 160);
  const labelEvery = 2 ** Math.ceil(Math.log2(Math.max(1, labelWidth / w)));
  const boxes = new Map();
  let y = 0;
  for (let first = 0; first < shownNodes.length; first += inBlock) {
    y += 18;
    data.columns.forEach((name, row) => {
      const labelled = h >= 9 || row === 0 || (row === data.columns.length - 1 && row * h >= 11);
      if (labelled) plot.text(left - 8, y + (row + 0.5) * h + 3, shorten(name, left - 8), "end");
    });
    shownNodes.slice(first, first + inBlock).forEach((node, i) => {
      const x = left + i * w;
      const named = i % labelEvery === 0 && x + labelWidth - 10 <= width;
      const [at, anchor] = labelEvery === 1 ? [x + w / 2, "middle"] : [x, ""];
      if (named) plot.text(at, y - 5, shorten(nodes.name[node], labelWidth), anchor);
      for (const endpoint of endpointsOfNode.get(node)) {
        const box = { x, y: y + endpoints.column[endpoint] * h, w: w - gap, h: h - gap };
        const tone = toneOf(endpoints, endpoint);
        boxes.set(endpoint, box);
        plot.cell(box, tone, endpointTarget(endpoint));
        if (w >= 44) plot.text(x + w / 2, box.y + 15, endpointText(endpoint), `middle ${inkOn(tone)}`);
        else if (tone === "dead") plot.cross(box);
      }
    });
    y += data.columns.length * h + 6;
  }
  plot.finish(y + (findings.length ? 30 : 0));
  // A fault in a leaf's uplinks is in none of its endpoints.
  pinFindings(plot, (place) => (place.part === "uplinks" ? [] : place.endpoints.map((e) => boxes.get(e)).filter(Boolean)));
}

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
function matrixCells(rows, columns, among) {
  const [rowOf, columnOf] = [bandNumbers(rows), bandNumbers(columns)];
  const cells = new Map();
  for (const pair of among) {
    const [row, column] = [rowOf[pairs.src[pair]], columnOf[pairs.dst[pair]]];
    if (row < 0 || column < 0) continue;
    const key = row * MAX_BANDS + column;
    if (!cells.has(key)) cells.set(key, { row, column, worst: pair, count: 0 });
    cells.get(key).count++;
  }
  return cells;
}

class PairMatrix {
  constructor(parent, width) {
    [this.parent, this.width] = [parent, width];
    const everything = range(nEndpoints).sort((a, b) => endpoints.leaf[a] - endpoints.leaf[b]);
    this.trail = [{ label: "All", from: everything, to: everything }]; // the levels opened so far
    this.marked = null; // the reader's choice, if it has pairs
    this.draw();
    choiceFollowers.push((place) => this.follow(place?.pairs.length ? place : null));
  }

  get bands() {
    return [bandsOf(this.trail.at(-1).from), bandsOf(this.trail.at(-1).to)];
  }

  follow(place) {
    if (place === this.marked) return;
    this.marked = place;
    if (place && !matrixCells(...this.bands, place.pairs).size) this.trail.length = 1;
    this.draw();
  }

  open(trail) {
    this.trail = trail;
    this.draw();
  }

  drawHeading() {
    const { trail, marked } = this;
    const back = (level, i) =>
      html("button", { disabled: i === trail.length - 1, onclick: () => this.open(trail.slice(0, i + 1)) }, level.label);
    const shown = marked ? `The outlined cells show the pairs of ${marked.label}` : "A cell shows its worst pair";
    const omitted = pairs.omitted ? ` The best ${pairs.omitted} pairs are left out.` : "";
    const hint = html("p", { className: "quiet" }, `Senders down, receivers across. ${shown}.${omitted}`);
    this.parent.replaceChildren(hint, html("div", { className: "bar" }, ...trail.map(back)));
  }

  draw() {
    this.drawHeading();
    tip.hidden = true;
    const [rows, columns] = this.bands;
    const plot = new Plot(this.parent, this.width, "Bandwidth between senders and receivers");
    const longest = (bands) => Math.min(150, CHARACTER_WIDTH * Math.max(...bands.map((band) => band.label.length)) + 1);
    const [left, top] = [longest(rows) + 10, longest(columns) * 0.87 + 14];
    const w = Math.min((this.width - left - 50) / columns.length, 110);
    const h = Math.min(Math.max(320 / rows.length, 12), 80);
    const boxAt = (row, column) => ({ x: left + column * w, y: top + row * h, w: w - 1, h: h - 1 });
    const own = new Set(this.marked?.endpoints);
    const weight = (band) => (band.members.some((endpoint) => own.has(endpoint)) ? "heading" : "");
    rows.forEach((band, row) => {
      plot.text(left - 6, top + (row + 0.5) * h + 3, shorten(band.label, 150), `end ${weight(band)}`);
      columns.forEach((_, column) => plot.cell(boxAt(row, column), "empty"));
    });
    columns.forEach((band, column) => {
      const [x, y] = [left + (column + 0.5) * w, top - 6];
      plot.text(x, y, shorten(band.label, 150), weight(band)).setAttribute("transform", `rotate(-60 ${x} ${y})`);
    });
    const outlined = matrixCells(rows, columns, this.marked?.pairs ?? []);
    for (const [key, cell] of new Map([...matrixCells(rows, columns, allPairs), ...outlined])) {
      const box = boxAt(cell.row, cell.column);
      this.drawCell(plot, box, cell, this.target(cell, rows[cell.row], columns[cell.column]), outlined.has(key));
    }
    plot.finish(top + rows.length * h);
  }

  drawCell(plot, box, { worst }, target, isMarked) {
    const [tone, [x, y]] = [toneOf(pairs, worst), centre(box)];
    const faded = this.marked && !isMarked;
    plot.cell(box, tone, target, faded ? "faded" : "");
    if (isMarked) plot.add("outline", `M${box.x} ${box.y}h${box.w}v${box.h}h${-box.w}z`);
    const text = tone === "dead" ? "dead" : threeDigits(pairs.measured[worst]);
    if (box.w >= 43 && box.h >= 15) plot.text(x, y + 4, text, `middle ${faded ? "" : inkOn(tone)}`);
    else if (tone === "dead") plot.cross(box);
  }

  target({ worst, count }, from, to) {
    const [src, dst] = [pairs.src[worst], pairs.dst[worst]];
    const text = `${nameOf(src)} → ${nameOf(dst)}\n${describe(pairs, worst)}`;
    if (from.members.length === 1 && to.members.length === 1) {
      return { describe: () => text, choose: () => visit(placeOfPair(src, dst)) };
    }
    const label = `${from.label} → ${to.label}`;
    return {
      describe: () => `${label}: ${count} measured; click to open. The worst is\n${text}`,
      choose: () => this.open([...this.trail, { label, from: from.members, to: to.members }]),
    };
  }
}

// The spread of bandwidth, curves over message size, and a burn-in's time line.
const WHERE = {
  node: pairs.overNvlink ? "Inside a node or over NVLink" : "Inside a node",
  leaf: "Across one leaf",
  spine: "Across the spines",
  network: "Across the network",
};

// Return round numbers from 0 to `top`.
function ticks(top) {
  const power = 10 ** Math.floor(Math.log10(top / 4));
  const step = power * [1, 2, 5, 10].find((factor) => top / (factor * power) <= 6);
  return range(Math.floor(top / step) + 1).map((i) => +(i * step).toPrecision(6));
}

// A plot with a heading and axes. `x` and `y` take a share of the axis, and `ticks` are [share, text].
class Chart extends Plot {
  constructor(parent, width, height, heading, xTicks, yTicks) {
    super(parent, width, heading);
    this.x = (share) => 48 + share * (width - 96);
    this.y = (share) => height - 26 - share * (height - 62);
    this.text(0, 14, heading, "heading");
    this.line("bus", [this.x(0), this.y(0)], [this.x(1), this.y(0)]);
    for (const [share, text] of xTicks) this.text(this.x(share), height - 11, text, "middle");
    for (const [share, text] of yTicks) {
      this.line("grid", [this.x(0), this.y(share)], [this.x(1), this.y(share)]);
      this.text(this.x(0) - 6, this.y(share) + 4, text, "end");
    }
  }

  band(xs, lows, highs) {
    const edge = (ys) => xs.map((x, i) => `${this.x(x)} ${this.y(ys[i])}`);
    this.add("band", `M${[...edge(lows), ...edge(highs).reverse()].join("L")}z`);
  }

  trace(xs, ys) {
    this.line("trace", ...xs.map((x, i) => [this.x(x), this.y(ys[i])]));
  }

  dot(x, y, size, tone, text) {
    this.cell({ x: this.x(x) - size / 2, y: this.y(y) - size / 2, w: size, h: size }, tone, { describe: () => text });
  }
}

function drawSpread(parent, width) {
  parent.append(html("p", { className: "quiet" }, "Measurements at each GB/s, on a log scale so that a single one shows."));
  for (const { crosses, top, median, expected, all, weak } of data.spread) {
    const total = all.reduce((a, b) => a + b);
    const heading = `${WHERE[crosses] ?? "With no path"}: ${total} measurements, median ${threeDigits(median)} GB/s`;
    const chart = new Chart(parent, width, 150, heading, ticks(top).map((t) => [t / top, t]), []);
    const rise = (count) => chart.y(Math.log1p(count) / Math.log1p(Math.max(...all)));
    all.forEach((count, bin) => {
      const [from, to] = [bin / all.length, (bin + 1) / all.length];
      const bar = (low, high) => ({ x: chart.x(from), y: rise(high), w: chart.x(to) - chart.x(from) - 1, h: rise(low) - rise(high) });
      const target = { describe: () => `${threeDigits(from * top)} to ${threeDigits(to * top)} GB/s: ${count}, ${weak[bin]} weak` };
      if (count > weak[bin]) chart.cell(bar(weak[bin], count), "ok", target);
      if (weak[bin]) chart.cell(bar(0, weak[bin]), "weaker", target);
    });
    if (expected) {
      chart.line("mark", [chart.x(expected / top), chart.y(0) + 3], [chart.x(expected / top), chart.y(1) - 6]);
      chart.text(chart.x(expected / top), chart.y(1) - 9, `expected ${threeDigits(expected)}`, "middle");
    }
    chart.finish(150);
  }
}

function sizeText(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 3);
  return `${+(bytes / 1024 ** power).toPrecision(4)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function drawCurves(parent, width) {
  for (const [crosses, unsorted] of groupBy(data.curves.filter((p) => p.size_bytes > 0), (p) => p.crosses)) {
    const points = unsorted.sort((a, b) => a.size_bytes - b.size_bytes);
    const logs = points.map((p) => Math.log2(p.size_bytes));
    const xs = logs.map((log) => (log - logs[0]) / (logs.at(-1) - logs[0] || 1));
    const top = 1.05 * Math.max(...points.map((p) => p.high)) || 1;
    const xTicks = points.map((p, i) => [xs[i], sizeText(p.size_bytes)]).filter((_, i) => i % Math.ceil(xs.length / 14) === 0);
    const heading = `${WHERE[crosses] ?? crosses}: GB/s of the median pair, with the lowest to the highest shaded`;
    const chart = new Chart(parent, width, 220, heading, xTicks, ticks(top).map((t) => [t / top, t]));
    const shares = (key) => points.map((p) => p[key] / top);
    chart.band(xs, shares("low"), shares("high"));
    chart.trace(xs, shares("median"));
    points.forEach((p, i) => {
      const text = `${sizeText(p.size_bytes)}: ${threeDigits(p.median)} GB/s (${threeDigits(p.low)} to ${threeDigits(p.high)})`;
      chart.dot(xs[i], p.median / top, 6, "switch", text);
    });
    chart.finish(220);
  }
}

function drawTimeline(parent, width) {
  const points = data.timeline.filter((p) => p.median_share !== null);
  if (!points.length) return;
  const [start, span] = [points[0].time, points.at(-1).time - points[0].time || 1];
  const clock = (time) => new Date(1000 * time).toISOString().slice(5, span < 1800 ? 19 : 16).replace("T", " ");
  const top = points.reduce((most, p) => Math.max(most, p.median_share), 1) * 1.05;
  const xTicks = range(5).map((i) => [i / 4, clock(start + (span * i) / 4)]);
  const heading = "Share of expected over time (UTC): the median, shaded down to the lowest; squares are findings";
  const chart = new Chart(parent, width, 220, heading, xTicks, ticks(top).map((t) => [t / top, percent(t)]));
  const xs = points.map((p) => (p.time - start) / span);
  const shares = (key) => points.map((p) => p[key] / top);
  chart.band(xs, shares("low_share"), shares("median_share"));
  chart.trace(xs, shares("median_share"));
  points.forEach((p, i) => {
    const text = `${clock(p.time)}, cycle ${p.cycle}: lowest ${percent(p.low_share)}, findings ${p.findings}`;
    if (p.findings) chart.dot(xs[i], p.low_share / top, 8, "weaker", text);
  });
  chart.finish(220);
}
